import json
from unittest import mock

import pytest
from helpers import table
from pytest import approx

from fedgate.config import Refusal
from fedgate.experiment import predictions, report
from fedgate.experiment.run_folder import SystemDraw
from fedgate.runtime.tables import as_csv, markdown

HEADER = "video,label,predicted,sent,score_Anomaly,score_NormalVideos\n"
GATE = (
    HEADER
    + "a,Anomaly,Anomaly,1,.9,.1\nb,Anomaly,NormalVideos,0,.3,.7\nc,NormalVideos,NormalVideos,0,.4,.6\n"
)
HYBRID = """\
video,label,predicted,sent,score_NormalVideos,score_Fire,score_Theft,prob_NormalVideos,prob_Fire,prob_Theft,note
a,Fire,Theft,1,.1,0,.9,.1,.4,.5,x
b,NormalVideos,NormalVideos,0,.8,.1,.1,.8,.1,.1,y
"""


def build(out, files, plot_links=lambda *_: []):
    for (draw, system), content in files.items():
        (path := out / SystemDraw(draw, system).file("predictions")).parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_text(content)
    with mock.patch.object(report, "plot_links", plot_links):
        report.build(out)
    return json.loads((out / "results.json").read_text(), parse_constant=pytest.fail), (
        out / "report.md"
    ).read_text()


def test_prediction_files_are_enough_and_the_undefined_is_null(tmp_path):
    results, text = build(tmp_path, {(0, "f-binary"): GATE, (0, "f-hybrid"): HYBRID})
    gate, hybrid = results["systems"].values()
    assert [gate[name] for name in ("accuracy", "f1", "auc", "fnr", "fpr")] == approx(
        [2 / 3, 2 / 3, 0.5, 0.5, 0]
    )
    assert hybrid["recall"] == {"Fire": 0, "Theft": None, "NormalVideos": 1}
    assert (hybrid["f1"], hybrid["auc"], hybrid["auc_vlm"]) == (0.5, 0.5, 1)
    assert "Absent from the test split: Theft" in text
    assert "0.667 [0.00, 1.00]" in text
    assert "| c-binary |" not in text  # it has no predictions
    assert "paper's results" not in text
    assert "misses of f-binary\n\n| video | score" in text and "| b | 0.300 |" in text
    flat = {(row["system"], row["metric"]): row for row in table(tmp_path / "results.csv")}
    assert list(flat["f-binary", "auc"].values()) == ["f-binary", "0", "auc", "0.5", "0.0", "1.0"]
    assert flat["f-hybrid", "recall_Theft"]["value"] == ""


def test_differences_are_paired_and_draws_report_the_worst(tmp_path):
    shuffled = "\ufeff" + HEADER + "\r\n\r\n".join(GATE.splitlines()[:0:-1])
    better = GATE.replace("NormalVideos,0,.3,.7", "Anomaly,1,.7,.3")
    results, text = build(
        tmp_path, {(0, "c-binary"): shuffled, (0, "f-binary"): GATE, (1, "f-binary"): better}
    )
    assert results["differences"]["f-binary - c-binary"]["accuracy"]["value"] == approx(1 / 6)
    assert results["differences"]["f-binary - c-binary"]["fpr"] == {"value": 0, "ci": [0, 0]}
    draws = results["draws"]["f-binary"]
    assert (draws["auc"]["mean"], draws["auc"]["worst"], draws["fnr"]["worst"]) == (0.75, 0.5, 0.5)
    assert "0.750 ± 0.354, worst 0.500" in text
    assert "c-binary has only one draw" in text and "f-binary has only" not in text
    for section in text.split("\n## "):
        if section.startswith(("Table II", "The worst")):
            assert "one draw, the first of 2" in section


def test_the_mean_of_the_draws_stands_beside_the_papers_figure(tmp_path):
    def gate(missed):
        said = ["NormalVideos,0,.1,.9"] * missed + ["Anomaly,1,.9,.1"] * (140 - missed)
        rows = [f"Arson{n:03}_x264,Anomaly,{one}\n" for n, one in enumerate(said)]
        rows += [f"Normal{n:03}_x264,NormalVideos,NormalVideos,0,.1,.9\n" for n in range(150)]
        return HEADER + "".join(rows)

    files = {(0, "c-binary"): gate(0), (0, "f-binary"): gate(0), (1, "f-binary"): gate(58)}
    _, text = build(tmp_path, files)
    assert "| f-binary | accuracy | 0.709 | 0.900 ± 0.141 | 2 |" in text
    assert "| c-binary | accuracy | 0.625 | 1.000 | 1 |" in text


def test_a_report_explains_each_thing_once_and_says_why_it_has_no_trade_off(tmp_path):
    _, text = build(tmp_path, {(0, "c-hybrid"): HYBRID, (0, "f-hybrid"): HYBRID})
    assert "trade-off.csv is empty, since it needs a gate" in text
    _, text = build(tmp_path, {(0, "c-binary"): GATE, (0, "f-binary"): GATE})
    assert text.count("is inconclusive") == 1 and "trade-off.csv is empty" not in text


OURS = """\
video,label,predicted,sent,score_Violence,score_Calm,path
'-id,Violence,Violence,0,.9,.1,data/Violence/-id.avi
Violence/1,Violence,Calm,0,.3,.7,data/Violence/1.avi
Calm/1,Calm,Calm,0,.4,.6,data/Calm/1/img
"""
THEIRS = """\
video,label,predicted,sent,score_Calm,score_Violence
/else/where/Calm/1,Calm,Calm,0,.6,.4
Violence\\1.avi,Violence,Calm,0,.7,.3
-id,Violence,Violence,0,.1,.9
"""


def test_two_forms_of_a_name_match_whichever_file_comes_first(tmp_path):
    with_paths = GATE.replace("\na,", "\nFight/a.mp4,")
    results, _ = build(tmp_path, {(0, "first"): with_paths, (0, "second"): GATE})
    assert results["differences"]["second - first"]["auc"]["value"] == 0


def test_someone_elses_names_and_order_of_classes_are_read_as_meant(tmp_path):
    files = {(0, "f-multi"): OURS, (0, "theirs"): THEIRS}
    with pytest.raises(Refusal, match="end with different classes"):
        build(tmp_path, files)
    settings = {"folders": {"Violence": [], "Calm": []}}
    info = {"data": "d", "vlm": "", "commit": "", "settings": settings, "sites": [], "test": [2, 1]}
    (tmp_path / "run.json").write_text(json.dumps(info))
    results, _ = build(tmp_path, files)
    assert results["systems"]["theirs"] == results["systems"]["f-multi"]
    assert results["differences"]["theirs - f-multi"]["f1"]["value"] == 0
    _, text = build(tmp_path, {(0, "theirs"): THEIRS.replace("-id", "zebra")})
    assert "Only one of them has -id" in text
    with pytest.raises(Refusal, match="lacks score_Calm"):
        build(tmp_path, {(0, "theirs"): THEIRS.replace("Calm", "Peace")})


def test_the_worst_recall_is_the_lowest_whatever_the_class_is_called(tmp_path):
    wrong = HYBRID.replace("Fire", "Absent")  # it ends like the metric "sent"
    right = wrong.replace("a,Absent,Theft", "a,Absent,Absent")
    results, _ = build(tmp_path, {(0, "f-hybrid"): wrong, (1, "f-hybrid"): right})
    recall = results["draws"]["f-hybrid"]["recall_Absent"]
    assert (recall["each"], recall["worst"]) == ([0, 1], 0)


def test_names_stay_text(tmp_path):
    rows = [[name, "A", "A", 0, 1, 0] for name in ["=1+1", "@x", 'a,"b"\nc', "é"]]
    text = as_csv([["video", "label", "predicted", "sent", "score_A", "score_B"], *rows])
    (tmp_path / "p.csv").write_text(text, newline="")
    assert predictions.read(tmp_path / "p.csv").videos == ["=1+1", "@x", 'a,"b"\\nc', "é"]
    assert "\n'=1+1," in text and "\n'@x," in text
    assert markdown("<b>|[a](b)\n*") == r"\<b\>\|\[a\](b) \*"


@pytest.mark.parametrize(
    "content, message",
    [
        ("", "needs the header"),
        (GATE.replace("a,Anomaly", "a,Fire"), "label is 'Fire'"),
        (GATE.replace(".9", "nan"), "must hold numbers"),
        (GATE.replace("\nb,", "\na,"), "a video twice"),
        (GATE + "d,Anomaly", "has 2 cells"),
        (GATE.replace(".3,.7", "-2.3,2.3"), "scores of b are not probabilities"),
        (GATE.replace(".3,.7", ".3,0"), "scores of b are not probabilities"),
    ],
)
def test_bad_prediction_files_are_refused(tmp_path, content, message):
    with pytest.raises(Refusal, match=message):
        build(tmp_path, {(0, "f-binary"): content})


def test_a_users_own_method_is_reported_and_compared(tmp_path):
    results, text = build(
        tmp_path, {(0, "f-binary"): GATE, (0, "my_method"): GATE, (0, "other"): HYBRID}
    )
    assert results["systems"]["my_method"] == results["systems"]["f-binary"]
    assert results["differences"]["my_method - f-binary"]["auc"]["value"] == 0
    assert "| my\\_method | 0.667" in text and "| other | 0.500" in text


def test_each_draw_has_the_default_rules_mistakes(tmp_path):
    def with_rule(*sent):
        return "".join(
            f"{line},{cell}\n"
            for line, cell in zip(GATE.splitlines(), ["sent_conformal", *sent], strict=True)
        )

    results, text = build(
        tmp_path, {(0, "f-binary"): with_rule(1, 1, 1), (1, "f-binary"): with_rule(1, 0, 0)}
    )
    assert "FNR in screening" in text
    assert results["draws"]["f-binary"]["conformal_fnr"]["each"] == [0, 0.5]


def test_the_interval_of_a_calibrated_gates_ece_holds_its_value(tmp_path):
    rows = [
        f"{p}-{n},{'Anomaly' if n < 20 * p else 'NormalVideos'},Anomaly,1,{p},{1 - p}\n"
        for p in (0.55, 0.65, 0.7, 0.75, 0.85, 0.9)
        for n in range(20)
    ]
    gate = build(tmp_path, {(0, "f-binary"): HEADER + "".join(rows)})[0]["systems"]["f-binary"]
    assert gate["ece"] == approx(0) and gate["ci"]["ece"][0] == 0 < gate["ci"]["ece"][1]


@pytest.mark.parametrize(
    "resaved",
    [
        GATE.replace(",", ";").replace(".", "0,"),
        GATE.replace(",", "\t"),
        GATE.replace(".9", '"0,9"'),
        GATE.replace("video,label", "Video,LABEL").replace("score_Anomaly", "SCORE_ANOMALY"),
        GATE.lower().replace(",1,", ",TRUE,"),
        "Results, March; draft\n,,,,,\n" + GATE.replace("\n", ",,\r\n,,,\r\n"),
    ],
)
def test_a_file_that_a_spreadsheet_saved_again_gives_the_same_predictions(tmp_path, resaved):
    (tmp_path / "a.csv").write_text(GATE)
    (tmp_path / "b.csv").write_text(resaved)
    clean, again = (repr(predictions.read(tmp_path / name)) for name in ("a.csv", "b.csv"))
    assert clean == again


def test_the_normal_class_is_found_in_any_column(tmp_path):
    rows = "video,label,predicted,sent,score_Normal,score_Anomaly\n"
    rows += "a,Anomaly,Anomaly,1,.1,.9\nb,Anomaly,Normal,0,.7,.3\nc,Normal,Normal,0,.8,.2\n"
    gate = build(tmp_path, {(0, "mine"): rows})[0]["systems"]["mine"]
    assert (gate["fpr"], gate["fnr"], gate["auc"]) == (0, 0.5, 1)


def test_a_win_that_the_next_draw_reverses_is_no_win_whatever_the_names(tmp_path, capsys):
    def gate(wrong):
        said = ["NormalVideos,0,.1,.9"] * wrong + ["Anomaly,1,.9,.1"] * (200 - wrong)
        return HEADER + "".join(f"{n},Anomaly,{one}\n" for n, one in enumerate(said))

    def difference(files):
        results, _ = build(tmp_path, files, report.plot_links)
        return results["differences"]["new - base"]["accuracy"]

    assert difference({(0, "base"): gate(40), (0, "new"): gate(20)})["ci"][0] > 0
    assert "leave out the variation between partitions" in (tmp_path / "report.md").read_text()
    both = difference({(1, "base"): gate(30), (1, "new"): gate(40)})
    assert both["value"] == approx(0.025) and both["ci"][0] < 0 < both["ci"][1]
    assert "leave out the variation between partitions" not in (tmp_path / "report.md").read_text()
    assert capsys.readouterr().out.count("mean of 2 draws") == 2
    assert {row["system"] for row in table(tmp_path / "trade-off.csv")} == {"base", "new"}
    assert (tmp_path / "figures/trade-off.png").exists()
