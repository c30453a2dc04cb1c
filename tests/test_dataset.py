import os
import re
import shutil
import subprocess
import sys
import unicodedata

import pytest
from helpers import ROOT, SHARED, needs_shared, write_frames, write_video

from fedgate import partition, train
from fedgate.config import Refusal, configure, read_classes
from fedgate.footage import cache
from fedgate.footage.dataset import find_videos, train_and_test
from fedgate.footage.lists import named_in
from fedgate.model import new_model
from fedgate.precision import CPU
from fedgate.runtime.terminal import Notes

PAPER = configure("paper")[0]
TABLE_1 = [[70, 401, 212, 127, 800], [30, 49, 38, 23, 150]]


def index(root, files, folders=PAPER.folders):
    for name in files:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    return [(video.name, video.label, video.split) for video in find_videos(root, folders)]


@pytest.mark.parametrize(
    "layout",
    [
        "{Split}/{folder}/{video}_{n}.png",
        "archive/UCF Crime/{split}/{folder}/{video}_{n}.png",
        "{SPLIT}/{folder}/{video}.AVI",
        "{folder}/{split}/{video}_{n}.png",
        "{Split}/{folder}/{video}/img_{n:05}.jpg",
        "{Split}/{folder}/{video}/{n}.png",
        "{Split}/{folder}/camera 2/{video}.mkv",
    ],
)
def test_layouts(tmp_path, layout):
    videos = [
        ("Arson1_x264", "Arson", "train"),
        ("Normal_Videos_003_x264", "NormalVideos", "test"),
        ("é", "abuse", "test"),
    ]
    files = [
        layout.format(
            video=unicodedata.normalize("NFD", v),
            folder=f,
            split=s,
            Split=s.title(),
            SPLIT=s.upper(),
            n=n,
        )
        for v, f, s in videos
        for n in (0, 10)
    ]
    folder = os.path.dirname(files[0])
    litter = [
        f"{folder}/{name}"
        for name in (".DS_Store", "Thumbs.db", "._x_0.png", "._x.mp4", "notes.txt")
    ]
    found = index(tmp_path, [*files, *litter, "__MACOSX/x/a.mp4", "README.md", ".git/a.mp4"])
    assert found == [
        ("Arson1_x264", 0, "train"),
        ("Normal_Videos_003_x264", 4, "test"),
        ("é", 2, "test"),
    ]


def test_fourteen_categories_make_five_classes(tmp_path):
    groups = ["Arson Explosion", "Burglary Robbery Shoplifting Stealing Vandalism"]
    groups += ["Abuse Arrest Assault Fighting Shooting", "RoadAccidents", "NormalVideos"]
    expected = sorted((name, c, None) for c, group in enumerate(groups) for name in group.split())
    assert index(tmp_path, [f"{name}/{name}.mp4" for name, _, _ in expected]) == expected


def test_own_classes_with_no_split(tmp_path, capsys):
    folders, _ = read_classes(ROOT / "examples/fights.toml")
    found = index(
        tmp_path,
        [f"{folder}/{n}.mp4" for folder in ("fight", "noFight") for n in range(10)],
        folders,
    )
    assert found[0] == ("fight/0", 0, None) and found[-1] == ("noFight/9", 1, None)
    splits = [train_and_test(find_videos(tmp_path, folders), seed) for seed in (0, 0, 1)]
    assert splits[0] == splits[1] != splits[2] and partition.class_counts(splits[0][1], 2) == [2, 2]
    assert "no split" in capsys.readouterr().out


@pytest.mark.parametrize(
    "files, message",
    [
        (["Train/Arson/a.mp4", "Train/Picnic/b.mp4"], "Picnic maps to no class"),
        (["Train/Arson/a.mp4", "Spare/Arson/b.mp4"], "b.mp4 is in neither"),
        (
            ["Train/Arson/a.mp4", "Val/Arson/b.mp4", "Test/Arson/c.mp4"],
            "b.mp4 is in a validation split",
        ),
        (
            ["Shoplifting/Normal/a.mp4"],
            "Shoplifting/Normal names both PropertyCrime and NormalVideos",
        ),
        (["Arson/a.mp4", "train.txt"], "train.txt looks like a split"),
        (["Arson/a.mp4", "Arson/a.avi"], "have one name"),
        (["Arson/notes.txt"], "holds no footage"),
        ([], "there is no folder"),
    ],
)
def test_bad_layouts_are_refused(tmp_path, files, message):
    with pytest.raises(Refusal, match=message):
        index(tmp_path / "data", files)


def test_lists_and_class_files_as_people_save_them(tmp_path):
    def untidy(name, text):
        (tmp_path / name).write_text(
            "".join(f"  {line} \r\n\r\n" for line in text.splitlines()), "utf-8-sig"
        )
        return tmp_path / name

    assert read_classes(untidy("c.toml", (ROOT / "ucf-crime.toml").read_text())) == read_classes(
        ROOT / "ucf-crime.toml"
    )
    index(tmp_path, ["Train/Arson/a b.mp4", "Train/Arson/c.mp4", "Test/Arson/d.mp4"])
    videos = find_videos(tmp_path, PAPER.folders)
    assert named_in(untidy("list.txt", "c\na b"), videos) == videos[:2]
    with pytest.raises(Refusal, match="names d, which is no training video"):
        named_in(untidy("list.txt", "c\nd"), videos)


@pytest.mark.parametrize(
    "text, message",
    [
        (b"[a]\n[b]", "exactly one"),
        (b"[a]\nfolder = ['x']\n[b]\nnormal = true", "takes only"),
        (b"['=a']\n[b]\nnormal = true", "rename the class"),
        (b"[a", "see .* for the form"),
        ("[a]".encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_class_files_are_refused(tmp_path, text, message):
    (tmp_path / "c.toml").write_bytes(text)
    with pytest.raises(Refusal, match=message):
        read_classes(tmp_path / "c.toml")


@needs_shared
@pytest.mark.parametrize(
    "repeats",
    ["Normal_Videos_for_Event_Recognition", "z_Normal_Videos_event", "Normal_Videos_event"],
)
def test_the_original_release_gives_table_1(tmp_path, repeats):
    clip, root, lists = (
        write_video(tmp_path / "clip.mp4"),
        tmp_path / "UCF_Crimes",
        SHARED / "data/ucf-lists",
    )
    for n, line in enumerate(
        (lists / "Anomaly_Train.txt").read_text().split()
        + (lists / "Anomaly_Test.txt").read_text().split()
    ):
        listed, name = line.split("/")
        folders = [f"Anomaly-Videos-Part-{1 + len(listed) % 4}/{listed}"]
        if listed.startswith("Training"):
            folders = [f"Training-Normal-Videos-Part-{1 + n % 2}"]
        elif listed.startswith("Testing"):
            folders = ["Testing_Normal_Videos_Anomaly", repeats]
        for folder in folders:
            (root / folder).mkdir(parents=True, exist_ok=True)
            os.link(clip, root / folder / name)
    shutil.copytree(lists, root / "Anomaly_Detection_splits")
    (root / "Anomaly_Train.txt").touch()
    (root / "Action_Regnition_splits").mkdir()
    (root / "Action_Regnition_splits/test_001.txt").write_text("Abuse/Abuse001_x264.mp4")
    splits = train_and_test(find_videos(root, PAPER.folders), 0)
    assert [partition.class_counts(videos, 5) for videos in splits] == TABLE_1
    assert len(cache.build(splits[1][:1], 3, tmp_path / "cache")[0].frames()) == 9


@needs_shared
def test_kaggles_layout_gives_table_1_and_trains_at_the_papers_size(tmp_path):
    subprocess.run(
        [sys.executable, SHARED / "tools/ucf_standin.py", tmp_path / "ucf", "--max-frames", "12"],
        check=True,
    )
    splits = train_and_test(find_videos(tmp_path / "ucf", PAPER.folders), 0)
    assert [partition.class_counts(videos, 5) for videos in splits] == TABLE_1
    videos, model = (
        cache.build(splits[0][::1000], 3, tmp_path / "cache"),
        new_model(PAPER, CPU),
    )
    assert (
        0
        < train.Trainer(model, videos, PAPER, CPU).local_epochs(
            0, train.new_optimizer(model), [810, 800]
        )
        < 5
    )
    assert model.blocks[0].norm.num_batches_tracked == 2


def test_cache_decodes_once_notices_changes_and_leaves_the_data_alone(tmp_path):
    data = tmp_path / "data"
    write_frames(data / "Arson/a_{}.png", 12), write_frames(data / "Arson/b_{}.png")
    before = sorted(data.rglob("*"))
    (data / "Arson").chmod(0o555)
    a, b = cache.build(find_videos(data, PAPER.folders), 3, tmp_path / "cache")
    assert (
        a.frames()[:, 0, 0, 0].tolist() == list(range(0, 120, 10))
        and sorted(data.rglob("*")) == before
    )
    written = {file: file.stat().st_mtime_ns for file in (tmp_path / "cache").iterdir()}
    shutil.copyfile(data / "Arson/a_50.png", data / "Arson/b_0.png")
    same, changed = cache.build(find_videos(data, PAPER.folders), 3, tmp_path / "cache")
    now = {file: file.stat().st_mtime_ns for file in (tmp_path / "cache").iterdir()}
    assert len(now) == 2 and len(now.items() & written.items()) == 1  # the old frames of b are gone
    assert changed.frames()[0, 0, 0, 0] == 50
    assert cache.content_hash([same, changed]) != cache.content_hash([a, b])


def test_cache_checks_for_space_first_and_keeps_no_half_video(tmp_path, monkeypatch):
    write_frames(tmp_path / "Arson/a_{}.png")
    (tmp_path / "Arson/a_30.png").touch(), (tmp_path / "Arson/a_40.png").touch()
    with pytest.raises(Refusal, match="Arson/a: only 1.0 of its 1.7 s"):
        cache.build(find_videos(tmp_path, PAPER.folders), 3, tmp_path / "cache")
    assert not list((tmp_path / "cache").iterdir())
    full = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    with pytest.raises(Refusal, match="the cache needs"):
        cache.build(find_videos(tmp_path, PAPER.folders), 3, tmp_path / "cache")


def test_a_damaged_cache_is_rebuilt_and_deleted_footage_leaves_it(tmp_path):
    def build():
        return cache.build(find_videos(tmp_path / "data", PAPER.folders), 3, tmp_path / "cache")

    for name, count in (("a", 3), ("b", 4), ("c", 5)):
        write_frames(tmp_path / f"data/Arson/{name}_{{}}.png", count)
    before = [video.frames().copy() for video in build()]
    zeroed, cut, _ = sorted((tmp_path / "cache").iterdir(), key=lambda file: file.stat().st_size)
    zeroed.write_bytes(bytes(30_000) + zeroed.read_bytes()[30_000:])
    cut.write_bytes(cut.read_bytes()[:20_000])
    for frame in (tmp_path / "data/Arson").glob("c_*"):
        frame.unlink()
    assert all(
        (video.frames() == frames).all() for video, frames in zip(build(), before[:2], strict=True)
    )
    assert len(list((tmp_path / "cache").iterdir())) == 2


def test_training_names_what_it_cannot_read_and_goes_on(tmp_path):
    write_video(tmp_path / "Arson/good.mp4"), (tmp_path / "Arson/empty.mp4").touch()
    write_video(tmp_path / "Arson/paused.mkv", [0, 1 / 30, 2 / 30, 60])
    notes = Notes()
    good, paused = cache.build(find_videos(tmp_path, PAPER.folders), 3, tmp_path / ".cache", notes)
    assert "left out" in notes.lines[0] and "empty.mp4" in notes.lines[0]
    assert "paused.mkv: 59.9 s of it are lost" in notes.lines[1] and paused.seconds(1) > 60


@pytest.mark.parametrize(
    "first, second",
    [
        ("training", "testing"),
        ("train", "val"),
        ("train_set", "test_set"),
        ("TrainData", "testset"),
        ("training/train", "training/test"),
        ("My Train Data", "my-test"),
    ],
)
def test_a_split_by_folders_is_used_whatever_they_are_called(tmp_path, first, second):
    found = index(
        tmp_path, [f"{first}/Arson/001.mp4", f"{second}/Arson/001.mp4", f"{first}/Normal/2.mp4"]
    )
    assert {name: split for name, _, split in found} == {
        f"{first}/Arson/001": "train",
        f"{second}/Arson/001": "test",
        "2": "train",
    }


def test_a_lists_line_never_means_a_video_of_another_class_or_split(tmp_path):
    index(
        tmp_path,
        ["train/Arson/1.mp4", "train/Normal/2.mp4", "test/Arson/1.mp4", "test/Arson/3.mp4"],
    )
    for line in ("Arson/2.mp4", "test/Arson/1.mp4"):
        (tmp_path / "list.txt").write_text(line)
        with pytest.raises(Refusal, match="no training video"):
            named_in(tmp_path / "list.txt", find_videos(tmp_path, PAPER.folders))


def test_a_train_station_is_no_split(tmp_path):
    assert {
        split for *_, split in index(tmp_path, ["Arson/train station/a.mp4", "Arson/yard/b.mp4"])
    } == {None}


@pytest.mark.parametrize(
    "form",
    [
        "{0}/{1}",
        "{0}/{1}.mp4",
        "data\\{0}\\{1}.MP4 1",
        "./{0}/{1}.mp4,0",
        '"{0}/{1}";',
        "{0}/{1}.mp4\t0",
    ],
)
def test_a_split_by_lists_is_used_however_they_name_videos(tmp_path, form):
    (tmp_path / "train.txt").write_text(
        f"{form.format('Arson', 'a')}\n\n{form.format('Normal', 'b')}"
    )
    (tmp_path / "test.csv").write_text("Held out in March\n\nLabel;Video\n0;Normal/a.mp4\n;\n")
    found = index(tmp_path, ["Arson/a.mp4", "Normal/a.mp4", "Normal/b.mp4"])
    assert found == [("Arson/a", 0, "train"), ("Normal/a", 4, "test"), ("b", 4, "train")]
    (tmp_path / "train.txt").write_text("")
    with pytest.raises(Refusal, match="train.txt is empty"):
        find_videos(tmp_path, PAPER.folders)


def test_copies_and_a_clips_folder_stay_together(tmp_path):
    runs = [
        f"Arson/clip{n}/{run}_{t}.jpg"
        for n in range(10)
        for run in ("img", "flow_x")
        for t in (1, 2)
    ]
    index(tmp_path, [*runs, *(f"Normal/{n}.mp4" for n in range(10))])
    for n in range(10):
        shutil.copy(tmp_path / f"Normal/{n}.mp4", tmp_path / f"Normal/copy of {n}.mp4")
    videos = find_videos(tmp_path, PAPER.folders)
    for seed in range(10):
        for part in [*train_and_test(videos, seed), *partition.dirichlet(videos, 3, 0.3, seed)]:
            clips = [re.sub("copy of |/img|/flow_x", "", video.name) for video in part]
            assert part and all(clips.count(clip) == 2 for clip in clips)


def test_copies_across_a_split_two_labels_and_tables_are_named(tmp_path):
    index(
        tmp_path,
        ["Train/Arson/a.mp4", "Train/Normal/b.mp4", "Test/Arson/line\nbreak.mp4", "labels.csv"],
    )
    shutil.copy(tmp_path / "Train/Arson/a.mp4", tmp_path / "Test/Arson/export.mp4")
    shutil.copy(tmp_path / "Train/Normal/b.mp4", tmp_path / "Train/Arson/c.mp4")
    notes = Notes()
    videos = find_videos(tmp_path, PAPER.folders, notes)
    assert [video.name for video in videos] == ["a", "b", "c", "export", "line\\nbreak"]
    table, *pairs = (line.replace(f"{tmp_path}/", "") for line in notes.lines)
    assert table == "the table labels.csv is not read: labels come from folders"
    assert sorted(pairs) == [
        "Train/Arson/a.mp4 and Test/Arson/export.mp4 are the same video, on both sides of the split,"
        " which flatters every figure",
        "Train/Normal/b.mp4 and Train/Arson/c.mp4 are the same video, with two labels:"
        " NormalVideos and Destruction",
    ]
