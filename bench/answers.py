"""Five VLMs' published answers for UCF-Crime's 290 test videos, as files for features.py --answers.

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
from pathlib import Path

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
KEYWORDS = [  # of each anomaly, in the order of the classes
    r"arson|explo[sd]|fire\b|flames",
    r"burglar|robb|shoplift|steal|theft|vandal",
    r"abus|arrest|assault|fight|shoot|altercation",
    r"accident|crash|colli[sd]",
]
DENIAL = r"\b(no|not|none|without)\b"


def from_log(file):
    """Each class weighs its summed confidence. A video can be normal only if every chunk is."""
    chunks = defaultdict(list)
    for entry in json.loads(file.read_bytes()).values():  # one for each incident of a video
        chunks[re.match(r".*_x264", entry["video_name"])[0]] += entry["video_prediction"].values()
    for video, own in chunks.items():
        weights = np.zeros(len(FOLDERS))
        for chunk in own:
            for name, confidence in zip(chunk["LLM_classes"], chunk["LLM_confidence"], strict=True):
                weights[class_of(name, FOLDERS)] += confidence
        weights[-1] *= all(chunk["LLM_classes"][0] == "Normal" for chunk in own)
        yield video, weights


def from_captions(file):
    """Each anomaly weighs its keywords, in sentences that deny nothing. With none, it is normal."""
    for video, captions in json.loads(file.read_bytes())["vid_captions"].items():
        sentences = re.split(r"[.\n]", " ".join(captions.values()).lower())
        text = " ".join(one for one in sentences if not re.search(DENIAL, one))
        counts = [len(re.findall(rf"\b({words})", text)) for words in KEYWORDS]
        yield video.removesuffix(".mp4"), np.array([*counts, not any(counts)], float)


def main(logs, vadtree, out):
    found = {name: from_log(logs / "logs/UCF_Crime/No_Few_Shot" / LOGS[name]) for name in LOGS}
    alone = vadtree / "captions.json"  # a copy of that one file will do
    found["LLaVA-Video-7B"] = from_captions(alone if alone.exists() else vadtree / CAPTIONS)
    for name, videos in found.items():
        rows = sorted([video, *weights / weights.sum()] for video, weights in videos)
        header = ["video", *(f"prob_{one}" for one in FOLDERS)]
        storage.write(out / f"{name}.csv", as_csv([header, *rows]))
        print(f"{out / name}.csv: {len(rows)} videos")


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    try:
        main(*map(Path, sys.argv[1:]))
    except FileNotFoundError as error:
        sys.exit(f"there is no {error.filename}: check out the commits that --help names")
