"""Convert five VLMs' published answers for UCF-Crime's 290 test videos, for features.py --answers.

    git clone https://github.com/pascalbenschopTU/VLLM_AnomalyRecognition
    git -C VLLM_AnomalyRecognition checkout a9faf5b
    git clone https://github.com/wenlongli10/VADTree && git -C VADTree checkout 0b5c54e
    python bench/answers.py VLLM_AnomalyRecognition VADTree runs/answers

There are no answers for training videos, so nothing here can be tuned. Each rule was written once.
"""

import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import numpy as np

from fedgate.footage.dataset import class_of
from fedgate.runtime import storage
from fedgate.runtime.settings import configure
from fedgate.runtime.tables import as_csv

FOLDERS = configure("paper").recipe.folders
LOGS = {  # in logs/UCF_Crime/No_Few_Shot
    "Qwen2.5-VL-7B": "Qwen2.5-VL-7B-Instruct/eval_20250723-085147.json",
    "NVILA-8B": "NVILA-8B-Video/eval_20250721-103016.json",
    "Gemma-3-4B": "Gemma3-4B/eval_20250810-231939.json",
    "VideoLLaMA3-7B": "VideoLLama3-7B/eval_20250813-125814.json",
}
CAPTIONS = (
    "result/UCF_Crime_test/EGEBD_x2x3x4_r50_eff_split_out_th0.5_peak_dfs_kmeans_1_0.4/"
    "LLaVA-Video-7B-Qwen2_ucf_prior_q_coarse/maxf64_ucf_prior_q_Here is a .json"
)
KEYWORDS = [  # a pattern for each anomaly, in the order of the classes
    r"arson|explo[sd]|fire\b|flames",
    r"burglar|robb|shoplift|steal|theft|vandal",
    r"abus|arrest|assault|fight|shoot|altercation",
    r"accident|crash|colli[sd]",
]
NEGATION = r"\b(no|not|none|without)\b"


class Chunk(TypedDict):
    """A VLM's answer for a few seconds of a video, as the logs store it."""

    LLM_classes: list[str]
    LLM_confidence: list[float]


def weights_from_log(file: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each video's name, and a weight for each class: the sum of its confidences over the chunks.

    A video can be normal only if every chunk is.
    """
    chunks_by_video: dict[str, list[Chunk]] = defaultdict(list)
    for incident in json.loads(file.read_bytes()).values():  # A video may have several.
        video = incident["video_name"].rpartition("_x264")[0] + "_x264"
        chunks_by_video[video] += incident["video_prediction"].values()
    for video, chunks in chunks_by_video.items():
        weights = np.zeros(len(FOLDERS))
        for chunk in chunks:
            for name, confidence in zip(chunk["LLM_classes"], chunk["LLM_confidence"], strict=True):
                weights[class_of(name, FOLDERS)] += confidence
        if any(chunk["LLM_classes"][0] != "Normal" for chunk in chunks):
            weights[-1] = 0  # The last class is the normal one.
        yield video, weights


def weights_from_captions(file: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each video's name, and a weight for each class: the count of its keywords in the captions.

    Sentences with a negation are left out. A video with no keyword is normal.
    """
    for video, captions in json.loads(file.read_bytes())["vid_captions"].items():
        sentences = re.split(r"[.\n]", " ".join(captions.values()).lower())
        text = " ".join(sentence for sentence in sentences if not re.search(NEGATION, sentence))
        counts = [len(re.findall(rf"\b({pattern})", text)) for pattern in KEYWORDS]
        normal_weight = 0 if any(counts) else 1
        yield video.removesuffix(".mp4"), np.array([*counts, normal_weight], float)


def main(logs: Path, vadtree: Path, out: Path) -> None:
    """Read the two clones, and write a CSV file of class probabilities for each VLM."""
    log_folder = logs / "logs/UCF_Crime/No_Few_Shot"
    weights_by_vlm = {vlm: weights_from_log(log_folder / log) for vlm, log in LOGS.items()}
    captions = vadtree / "captions.json"  # A copy of that file can stand in for the whole clone.
    if not captions.exists():
        captions = vadtree / CAPTIONS
    weights_by_vlm["LLaVA-Video-7B"] = weights_from_captions(captions)
    header = ["video", *(f"prob_{name}" for name in FOLDERS)]
    for vlm, videos in weights_by_vlm.items():
        rows = sorted([video, *weights / weights.sum()] for video, weights in videos)
        file = out / f"{vlm}.csv"
        storage.write(file, as_csv([header, *rows]))
        print(f"{file}: {len(rows)} videos")


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    try:
        main(*map(Path, sys.argv[1:]))
    except FileNotFoundError as error:
        sys.exit(f"there is no {error.filename}: check out the commits that --help names")
