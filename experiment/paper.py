"""The results that the paper's text gives, on all of UCF-Crime with Qwen3-VL-8B."""

import re

import numpy as np

from ..systems import Predictions

# fmt: off
RESULTS: dict[str, dict[str, float]] = {
    "c-binary": {"accuracy": 0.625, "f1": 0.693, "auc": 0.790, "ece": 0.103},
    "f-binary": {"accuracy": 0.709, "f1": 0.729, "auc": 0.766, "ece": 0.224},
    "f-multi": {"f1": 0.048, "recall_Destruction": 1.0, "recall_PropertyCrime": 0.0,
                "recall_Violence": 0.026, "recall_RoadAccidents": 0.0, "recall_NormalVideos": 0.0},
    "c-hybrid": {"f1": 0.506, "sent": 0.797, "recall_PropertyCrime": 0.918, "recall_Violence": 0.395,
                 "recall_RoadAccidents": 0.739},
    "f-hybrid": {"f1": 0.503, "auc": 0.673, "fnr": 0.293, "sent": 0.514, "recall_Destruction": 0.167,
                 "recall_PropertyCrime": 0.633, "recall_Violence": 0.263, "recall_RoadAccidents": 0.652,
                 "recall_NormalVideos": 0.667},
    "f-hybrid-sensitive": {"f1": 0.485, "auc": 0.692, "fnr": 0.229, "sent": 0.579,
                           "recall_Destruction": 0.267, "recall_Violence": 0.316,
                           "recall_RoadAccidents": 0.739, "recall_NormalVideos": 0.600},
}
# fmt: on
# The numbers of test videos in Table I: in the five classes, and in a gate's two.
TEST_VIDEOS = ([30, 49, 38, 23, 150], [140, 150])


def uses_paper_test_split(system: Predictions) -> bool:
    has_ucf_names = all(re.search(r"\d{3}_x264", name) for name in system.videos)
    return has_ucf_names and np.bincount(system.label).tolist() in TEST_VIDEOS
