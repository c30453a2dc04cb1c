import os
import random
import re
import shutil
import unicodedata

import pytest
from helpers import ROOT, TINY, picture, table, write_frames, write_video
from PIL import Image

from fedgate import partition, train
from fedgate.beyond.precision import CPU
from fedgate.config import Refusal
from fedgate.experiment import answers, inputs
from fedgate.experiment.assign_videos import train_and_test, write_site_lists
from fedgate.footage import cache
from fedgate.footage.dataset import find_videos
from fedgate.footage.names import named_in
from fedgate.model import new_model
from fedgate.nodes import client
from fedgate.nodes.site import split_videos
from fedgate.runtime import checkpoints, processes
from fedgate.runtime.classes import read_classes
from fedgate.runtime.settings import Options, configure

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
    folders = read_classes(ROOT / "examples/fights.toml")["folders"]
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
            "Shoplifting/Normal matches two classes, PropertyCrime and NormalVideos",
        ),
        (["Arson/a.mp4", "train.txt"], "train.txt looks like a split"),
        (
            ["Arson/a.mp4", "UCF_Train.json", "UCFTest.json"],
            "UCFTest.json and .*UCF_Train.json may hold",
        ),
        (["Arson/a.mp4", "splits.pkl"], "splits.pkl may hold a split"),
        (["Arson/a.mp4", "split.csv"], "split.csv looks like a split"),
        (
            ["My Train Data/Arson/a.mp4", "my-test/Arson/b.mp4"],
            "My Train Data and my-test may be a split",
        ),
        (["Arson/a.mp4", "Arson/a.avi"], "have the same name"),
        (["Arson/notes.txt"], "holds no footage"),
        ([], "cannot read the folder"),
    ],
)
def test_bad_layouts_are_refused(tmp_path, files, message):
    with pytest.raises(Refusal, match=message):
        index(tmp_path / "data", files)


def save_untidily(path, text):
    """With a byte order mark, Windows line ends, blank lines and stray spaces."""
    path.write_text("".join(f"  {line} \r\n\r\n" for line in text.splitlines()), "utf-8-sig")
    return path


def test_an_untidy_class_file_is_read(tmp_path):
    untidy = save_untidily(tmp_path / "c.toml", (ROOT / "ucf-crime.toml").read_text())
    assert read_classes(untidy) == read_classes(ROOT / "ucf-crime.toml")


def test_an_untidy_list_is_read(tmp_path):
    index(tmp_path, ["Train/Arson/a b.mp4", "Train/Arson/c.mp4", "Test/Arson/d.mp4"])
    videos = find_videos(tmp_path, PAPER.folders)
    assert named_in(save_untidily(tmp_path / "list.txt", "c\na b"), videos) == videos[:2]
    with pytest.raises(Refusal, match="names d, which matches no training video"):
        named_in(save_untidily(tmp_path / "list.txt", "c\nd"), videos)


@pytest.mark.parametrize(
    "text, message",
    [
        (b"[a]\n[b]", "exactly one"),
        (b"[a]\nfolder = ['x']\n[b]\nnormal = true", "takes only"),
        (b"['=a']\n[b]\nnormal = true", "rename the class"),
        (b"[a", "see .* for an example"),
        ("[a]".encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_class_files_are_refused(tmp_path, text, message):
    (tmp_path / "c.toml").write_bytes(text)
    with pytest.raises(Refusal, match=message):
        read_classes(tmp_path / "c.toml")


# UCF-Crime's training and test videos, as its lists count them.
CATEGORIES = {
    "Abuse": (48, 2),
    "Arrest": (45, 5),
    "Arson": (41, 9),
    "Assault": (47, 3),
    "Burglary": (87, 13),
}
CATEGORIES |= {
    "Explosion": (29, 21),
    "Fighting": (45, 5),
    "RoadAccidents": (127, 23),
    "Robbery": (145, 5),
}
CATEGORIES |= {
    "Shooting": (27, 23),
    "Shoplifting": (29, 21),
    "Stealing": (95, 5),
    "Vandalism": (45, 5),
}


def ucf_crime():
    """Each video's split, category and name."""
    for category, (training, testing) in CATEGORIES.items():
        for n in range(training + testing):
            yield "Train" if n < training else "Test", category, f"{category}{n + 1:03}_x264"
    yield from (("Train", "NormalVideos", f"Normal_Videos{n:03}_x264") for n in range(800))
    yield from (("Test", "NormalVideos", f"Normal_Videos_{n:03}_x264") for n in range(150))


@pytest.mark.parametrize(
    "repeats", ["Normal_Videos_for_Event_Recognition", "z_Normal_Videos_event", "again"]
)
def test_the_original_release_gives_table_1(tmp_path, repeats):
    lists, files = {"Train": "", "Test": ""}, {}
    for n, (split, category, name) in enumerate(ucf_crime()):
        listed, folder = category, f"Anomaly-Videos-Part-{1 + len(category) % 4}/{category}"
        if category == "NormalVideos":
            listed = f"{split}ing_Normal_Videos_Anomaly"
            folder = listed if split == "Test" else f"Training-Normal-Videos-Part-{1 + n % 2}"
        lists[split] += f"{listed}/{name}.mp4\n"
        # A twin that is listed.
        files[f"{folder}/{name}.mp4"] = name.replace("Robbery002", "Robbery001")
        if folder.startswith("Testing") and n % 3 == 0:
            files[f"{repeats}/{name}.mp4"] = name
    files |= {f"Anomaly_Detection_splits/Anomaly_{split}.txt": lists[split] for split in lists}
    files |= {
        "Anomaly_Train.txt": "",
        "Action_Regnition_splits/test_001.txt": "Abuse/Abuse001_x264.mp4",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    splits = train_and_test(find_videos(tmp_path, PAPER.folders), 0)
    assert [partition.class_counts(videos, 5) for videos in splits] == TABLE_1
    assert {video.name for videos in splits for video in videos} == {
        name for *_, name in ucf_crime()
    }


def test_kaggles_layout_gives_table_1_and_trains_at_the_papers_size(tmp_path):
    for split, category, name in ucf_crime():
        write_frames(tmp_path / "ucf" / split / category / f"{name}_{{}}.png", 2)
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


@pytest.fixture
def a_day_later(monkeypatch):
    """The cache prunes only what has not been used for a day."""
    monkeypatch.setattr(cache, "DAY", -60)


def test_cache_decodes_once_notices_changes_and_leaves_the_data_alone(tmp_path, a_day_later):
    data = tmp_path / "data"
    write_frames(data / "Arson/a_{}.png", 12)
    write_frames(data / "Arson/b_{}.png")
    before = sorted(data.rglob("*"))
    (data / "Arson").chmod(0o555)
    a, b = cache.build(find_videos(data, PAPER.folders), 3, tmp_path / "cache")
    assert (
        a.frames()[:, 0, 0, 0].tolist() == list(range(0, 120, 10))
        and sorted(data.rglob("*")) == before
    )
    written = {file: file.stat().st_ino for file in (tmp_path / "cache").iterdir()}
    shutil.copyfile(data / "Arson/a_50.png", data / "Arson/b_20.png")
    same, changed = cache.build(find_videos(data, PAPER.folders), 3, tmp_path / "cache")
    now = {file: file.stat().st_ino for file in (tmp_path / "cache").iterdir()}
    assert len(now) == 2 and len(now.items() & written.items()) == 1  # the old frames of b are gone
    assert changed.frames()[2, 0, 0, 0] == 50
    before, after = (split_videos(videos, PAPER) for videos in ([a, b], [same, changed]))
    assert before.declaration.data != after.declaration.data


def cache_entries(folder):
    cache.build(find_videos(folder, PAPER.folders), 3, folder / ".cache")
    return list((folder / ".cache").iterdir())


def test_the_cache_keeps_no_half_video(tmp_path, capsys):
    write_frames(tmp_path / "Arson/a_{}.png")
    (tmp_path / "Arson/a_30.png").touch()
    (tmp_path / "Arson/a_40.png").touch()
    write_frames(tmp_path / "Arson/b_{}.png", 4)
    assert len(cache_entries(tmp_path)) == 1
    assert "Arson/a: only 1.0 of its 1.7 s" in capsys.readouterr().out


def test_the_cache_keeps_no_frames_of_other_code(tmp_path, monkeypatch, a_day_later):
    write_frames(tmp_path / "Arson/a_{}.png")
    (before,) = cache_entries(tmp_path)
    monkeypatch.setattr(cache, "DECODER_VERSION", "edited")
    (after,) = cache_entries(tmp_path)
    assert after != before


def test_a_killed_worker_is_named():
    with pytest.raises(Refusal, match="was killed"), processes.pool(1) as pool:
        pool.submit(os._exit, 1).result()


def test_a_damaged_cache_is_rebuilt_and_deleted_footage_leaves_it(tmp_path, a_day_later):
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
    write_video(tmp_path / "Arson/good.mp4")
    (tmp_path / "Arson/empty.mp4").touch()
    write_video(tmp_path / "Arson/paused.mkv", [0, 1 / 30, 2 / 30, 60])
    notes = []
    good, paused = cache.build(
        find_videos(tmp_path, PAPER.folders), 3, tmp_path / ".cache", notes.append
    )
    assert "left out" in notes[0] and "empty.mp4" in notes[0]
    assert "paused.mkv: 59.9 s of it are paused" in notes[1] and paused.seconds(1) > 60


@pytest.mark.parametrize(
    "first, second",
    [
        ("training", "testing"),
        ("train", "val"),
        ("train_set", "test_set"),
        ("TrainData", "testset"),
        ("archive/train", "archive/test"),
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
    files = [
        "Arson/train_station/a.mp4",
        "Arson/testaccio/b.mp4",
        "train_station.txt",
        "latest.json",
    ]
    assert {split for *_, split in index(tmp_path, files)} == {None}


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


def test_a_split_with_an_empty_or_missing_list_is_refused(tmp_path):
    index(tmp_path, ["Arson/a.mp4", "Normal/a.mp4", "Normal/b.mp4"])
    (tmp_path / "test.csv").write_text("Normal/a.mp4")
    (tmp_path / "train.txt").write_text("")
    with pytest.raises(Refusal, match="train.txt is empty"):
        find_videos(tmp_path, PAPER.folders)
    (tmp_path / "train.txt").write_text("Arson/a")
    (tmp_path / "test.csv").unlink()
    with pytest.raises(Refusal, match="test.txt is empty or missing"):
        find_videos(tmp_path, PAPER.folders)


@pytest.mark.parametrize(
    "forms",
    [
        ["{kind}/clip{n}/img_{t}.jpg", "{kind}/clip{n}/flow_x_{t}.jpg"],
        ["{kind}/clip{n}/rgb/{t}.jpg", "{kind}/clip{n}/depth/{t}.jpg", "{kind}/clip{n}/video.mp4"],
        ["videos/{kind}/clip{n}.mp4", "frames/{kind}/clip{n}/{t}.png"],
        ["{kind}/avi/clip{n}.avi", "{kind}/mp4/clip{n}.mp4", "{kind}/png/clip{n}_{t}.png"],
    ],
)
def test_the_forms_of_one_clip_stay_together(tmp_path, forms):
    places = [
        {"kind": kind, "n": n, "t": t}
        for kind in ("Arson", "Normal")
        for n in range(10)
        for t in (1, 2)
    ]
    index(tmp_path, [form.format(**place) for form in forms for place in places])
    videos = find_videos(tmp_path, PAPER.folders)
    for seed in range(10):
        for part in [*train_and_test(videos, seed), *partition.dirichlet(videos, 3, 0.3, seed)]:
            clips = [(video.label, re.search(r"clip\d", video.name)[0]) for video in part]
            assert part and all(clips.count(clip) == len(forms) for clip in clips)


def test_identical_files_count_once_and_a_list_may_name_any_of_them(tmp_path, capsys):
    data = tmp_path / "data"
    once = index(
        data,
        [
            "Clips/Arson/a.mp4",
            "Clips/Arson/b_1.png",
            "Clips/Arson/b_2.png",
            "Clips/Arson/b_3.png",
            "Clips/Normal/c.mp4",
        ],
    )
    shutil.copytree(data / "Clips", data / "again/Clips")
    assert index(data, []) == once
    assert "3 are copies" in capsys.readouterr().out
    (tmp_path / "list.txt").write_text("c.mp4\nagain/Clips/Arson/a.mp4")
    assert [v.name for v in named_in(tmp_path / "list.txt", find_videos(data, PAPER.folders))] == [
        "a",
        "c",
    ]


NAMES = [
    "video",
    "Video",
    "file",
    "name",
    "path",
    "0",
    "1",
    "1 0",
    "a",
    "A",
    "a.mp4",
    "a,b",
    "a;1",
    ";",
    '"a"',
    "'",
    " a",
]
NAMES += [
    "=1",
    "a\tb",
    "a\nb",
    "\ufeffa",
    "e\u0301",
    "\udcff",
    "a\\b",
    "#",
    "train",
    "test",
    "Arson",
    "-",
    "x" * 200,
]


@pytest.mark.parametrize("seed", range(25))
def test_whatever_the_names_each_site_gets_the_videos_of_the_plan(tmp_path, seed):
    rng, data = random.Random(seed), tmp_path / "data"
    folders = [
        f"{kind}/{place}"
        for kind in ("Arson", "Normal")
        for place in ("", "yard", "train_station", "a,b")
    ]
    stems = {(rng.choice(folders), rng.choice(NAMES)) for _ in range(40)}
    # Else two have the same name.
    stems = {(folder, stem.strip()): stem for folder, stem in sorted(stems)}
    for (folder, _), stem in stems.items():
        (data / folder).mkdir(parents=True, exist_ok=True)
        (data / folder / f"{stem}.mp4").write_text(str(rng.randrange(200)))
    found = find_videos(data, PAPER.folders)
    pool, test = train_and_test(found, seed)
    plan = partition.dirichlet(pool, 2, 1, seed)
    write_site_lists(plan, PAPER.classes, tmp_path)
    parts = [test]
    for n, planned in enumerate(plan):
        own = named_in(tmp_path / f"site-{n}.txt", find_videos(data, PAPER.folders))
        assert partition.set_aside(own, 0.2, seed) == partition.set_aside(planned, 0.2, seed)
        parts += partition.set_aside(own, 0.2, seed)
    contents = [{video.source.path.read_text() for video in part} for part in parts]
    assert sum(map(len, contents)) == len({file.read_text() for file in data.rglob("*.mp4")})


def test_a_video_called_video_is_trained_on_over_grpc(tmp_path, start):
    for n, name in enumerate(["a", "b", "c", "d", "video", "x"] * 2):
        write_frames(
            tmp_path / "data" / ["Arson", "Normal"][n // 6] / f"{name}{'s' * (n // 6)}_{{}}.png",
            2 + n,
        )
    start("all", **TINY | {"rounds": 1}, data="data", clients=1, systems="f-binary").ends(0)
    (file,) = tmp_path.glob("runs/all/models/*/checkpoint.safetensors")
    checkpoint = checkpoints.read_checkpoint(file)
    assert sum(checkpoint.sites[0].counts) + len(checkpoint.validation) == 10
    assert len(table(tmp_path / "runs/all/predictions/f-binary.csv")) == 2


def test_copies_across_a_split_two_labels_and_tables_are_named(tmp_path):
    index(
        tmp_path,
        ["Train/Arson/a.mp4", "Train/Normal/b.mp4", "Test/Arson/line\nbreak.mp4", "labels.csv"],
    )
    shutil.copy(tmp_path / "Train/Arson/a.mp4", tmp_path / "Test/Arson/export.mp4")
    shutil.copy(tmp_path / "Train/Normal/b.mp4", tmp_path / "Train/Arson/c.mp4")
    notes = []
    videos = find_videos(tmp_path, PAPER.folders, notes.append)
    assert [video.name for video in videos] == ["a", "b", "c", "export", "line\\nbreak"]
    table, *pairs = (line.replace(f"{tmp_path}/", "") for line in notes)
    assert table == "the table labels.csv is not read: labels come from folders"
    assert sorted(pairs) == [
        "Train/Arson/a.mp4 and Test/Arson/export.mp4 are the same video, on both sides of the split,"
        " which makes every score optimistic",
        "Train/Arson/c.mp4 and Train/Normal/b.mp4 are the same video, with two labels:"
        " Destruction and NormalVideos",
    ]


def test_masks_are_not_videos(tmp_path, capsys):
    files = ["Arson/a.mp4", "Arson/a_annotations/a_0000.png", "Arson/b/0.png", "Arson/b_gt/0.bmp"]
    files += ["Arson/b/0_gt.png", "Arson/car_gt/c.mp4", "Arson/masks/b/0.png"]
    assert [name for name, *_ in index(tmp_path, files)] == ["a", "b", "c"]
    assert "passed over 4 snapshots, masks" in capsys.readouterr().out


def test_a_path_that_names_both_splits_is_refused(tmp_path):
    with pytest.raises(Refusal, match="test/Normal/train names two splits"):
        index(tmp_path, ["train/Normal/train/a.mp4", "test/Normal/train/b.mp4"])


def test_files_and_frames_together_need_the_frames_rate_and_are_then_sampled_alike(tmp_path):
    data = tmp_path / "data"
    write_video(data / "Arson/file.mp4")
    for n in range(90):
        Image.fromarray(picture(n / 30)).save(data / f"Arson/frames_{n}.png")

    def load(**more):
        return client.load_videos(data, PAPER, Options(cache=tmp_path / "cache", **more))

    with pytest.raises(Refusal, match="give --source-fps"):
        load()
    with pytest.raises(Refusal, match="give --source-fps"):
        inputs.find_videos(data, configure("paper"))
    file, frames = load(source_fps=30)
    assert file.frames().shape == frames.frames().shape == (9, 64, 64, 3)
    assert abs(file.frames().astype(int) - frames.frames()).mean() < 2
    assert len(load(source_fps=15)[1].frames()) == 18  # and not what the cache has
    for video in inputs.find_videos(data, configure("paper", source_fps=30)):
        stills = answers.read_stills(video.source, 3, [1, 7], 64)
        assert stills.seconds == pytest.approx([0, 2])
        clocks = [image.getpixel((5, 40))[0] for image in stills.images()]
        assert clocks == pytest.approx([50, 170], abs=4)
