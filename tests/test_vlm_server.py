"""A VLM behind a model server: its dialects, its failures, and its secrets."""

import base64
import json
import math
from contextlib import nullcontext

import grpc
import pytest
from helpers import TINY, model_server, serving, table, tiny
from pytest import approx
from test_vlm import CLASSES, QUESTIONS, footage

from fedgate.beyond.precision import CPU
from fedgate.config import Refusal
from fedgate.experiment import answers, run
from fedgate.proto import fedgate_pb2 as pb
from fedgate.proto import wire
from fedgate.runtime.vlm_backend import Backend
from fedgate.runtime.vlm_failure import Failure
from fedgate.runtime.vlm_remote import RemoteVLM


def backend(url, **settings):
    return Backend(*tiny(vlm=url, **settings)[1:], CPU)


def read(choice):
    return RemoteVLM("http://127.0.0.1", None).read(choice, CLASSES[:-1])


def says(text):
    return 200, {"choices": [{"message": {"content": text}}]}


def test_answers_are_kept_by_frames_prompt_and_model(tmp_path):
    with model_server() as http:

        def asks(video, question=1, **settings):
            before = len(http.requests)
            asked = answers.Answers([], tiny(vlm=http.url, out=tmp_path, **settings))
            asked.ask(video, [QUESTIONS[question]])
            return len(http.requests) - before

        assert [asks(footage()), asks(footage())] == [1, 0]
        next(tmp_path.glob("cache/*")).write_text("[0.0, 0")  # cut off
        assert [asks(footage()), asks(footage(1)), asks(footage(), 0)] == [1, 1, 1]
        http.model = "another"
        assert asks(footage()) == 1
        http.listing = {"data": [{"id": "another:latest", "created": 1}, {"id": "other"}]}
        assert [asks(footage(), vlm_model="another") for _ in range(2)] == [1, 0]
        http.listing["data"][0]["created"] = 2  # pulled again under the same name
        assert asks(footage(), vlm_model="another") == 1
        http.intervene = lambda request: says("B")  # only its answers tell
        assert asks(footage(), vlm_model="another") == 1
        with pytest.raises(Refusal, match="with --vlm-model"):
            asks(footage(), vlm_model="stand-in")
    parts = http.requests[0]["messages"][0]["content"]
    assert [part["type"] for part in parts] == ["text", "image_url", "text", "image_url", "text"]
    assert base64.b64decode(parts[1]["image_url"]["url"].split(",")[1]) == footage().jpegs[0]
    assert (http.requests[0]["temperature"], http.requests[0]["top_logprobs"]) == (0, 20)


@pytest.mark.parametrize(
    "intervene, kept",
    [
        (lambda r: "logprobs" in r and (400, {}), {"temperature"}),
        (lambda r: "logprobs" in r and (403, {}), {"temperature"}),
        (lambda r: r.get("top_logprobs", 0) > 5 and (422, {}), {"temperature", "logprobs"}),
        (lambda r: "temperature" in r and (400, {}), set()),
        (lambda r: "max_tokens" in r and says(""), {"temperature", "logprobs"}),  # it thinks first
        (lambda r: {"temperature", "max_tokens", "logprobs"} & r.keys() and (400, {}), set()),
    ],
)
def test_the_trial_finds_what_a_server_takes(intervene, kept):
    with model_server() as http:
        http.intervene, http.listing = intervene, [{"id": "in a bare list"}]
        ready = backend(http.url)
        ready.check()
        assert ready.ask(footage(), QUESTIONS[1:]) == [[0, 0, 1, 0]]
    (request,) = http.requests
    assert request.keys() & {"temperature", "max_tokens", "logprobs"} == kept


def test_a_server_with_no_model_yet_is_waited_for_and_a_bad_key_is_not(tmp_path):
    with model_server() as http:
        http.listing = {"data": None}
        with serving(tmp_path, vlm=http.url) as hub:
            assert "no model yet" in hub.service.vlm_problem()
            http.listing = None
            assert hub.service.vlm_problem() == ""
        http.intervene = lambda request: (401, {})
        with pytest.raises(Refusal, match="set FEDGATE_VLM_KEY"), serving(tmp_path, vlm=http.url):
            pass


@pytest.mark.parametrize("key", ["sesame-key\r", ""])
def test_no_failure_costs_the_report_or_gives_a_secret_away(
    scenes, tmp_path, monkeypatch, capsys, key
):
    monkeypatch.setenv("FEDGATE_VLM_KEY", key)
    monkeypatch.setattr(answers, "WAITS", [0])
    with model_server() as http:
        url = http.url.replace("//", "//user:sesame-password@") + "?token=sesame-query"
        echo = (
            "your key is sesame-key, or sesame-password"
            if key
            else "your password is sesame-password"
        )
        failures = [(code, {"error": echo}) for code in (503, 429, 400, 401, 404)] + [
            says(echo),
            (200, {"x": echo}),
        ]
        # For 7 videos, 2 prompts each.
        script = [
            failures[0],
            None,
            None,
            failures[1],
            failures[1],
            *failures[2:6],
        ]
        http.intervene = lambda request: not request["is_trial"] and script and script.pop(0)
        given = TINY | {
            "data": scenes.data,
            "cache": scenes.cache,
            "out": tmp_path,
            "vlm": url,
            "systems": "vlm",
        }
        run.run(given.pop("preset"), given)
        assert [row["predicted"] for row in table(tmp_path / "predictions/vlm.csv")] == [
            "Violence",
            *[""] * 5,
            "Violence",
        ]
        result = json.loads((tmp_path / "results.json").read_text())["systems"]["vlm"]
        assert (result["no_label"], result["fnr"], result["recall"]["NormalVideos"]) == (5, 0, 0)
        assert "no label for some videos: 5 in vlm" in (tmp_path / "report.md").read_text()
        run.run("quick", given)
        assert {row["predicted"] for row in table(tmp_path / "predictions/vlm.csv")} == {"Violence"}
        basic = "Basic " + base64.b64encode(b"user:sesame-password").decode()
        assert http.requests[0]["authorization"] == ("Bearer sesame-key" if key else basic)

        heard, codes = [], set()
        with serving(tmp_path / "hub", vlm=url) as hub:
            link, hub.service.gate = wire.Link(hub.options()), b"trained"
            for failure in failures:
                http.intervene = lambda request, failure=failure: failure
                with pytest.raises(grpc.RpcError) as error:
                    link.call("Classify", pb.Frames(**vars(footage())))
                hub.service.backend.trial = ""
                heard += [error.value.details(), link.call("Describe", pb.Empty()).vlm_problem]
                codes.add(error.value.code().name)
            http.shutdown(), http.server_close()
            heard.append(link.call("Describe", pb.Empty()).vlm_problem)
    assert all(heard) and codes == {"ABORTED", "INVALID_ARGUMENT", "UNAVAILABLE"}
    stored = [file.read_bytes().decode("latin-1") for file in tmp_path.rglob("*") if file.is_file()]
    assert not any(
        "sesame" in text or f"127.0.0.1:{http.server_port}" in text for text in heard + stored
    )
    terminal = capsys.readouterr().out
    assert "sesame" not in terminal and "is ***" in terminal


def test_a_nan_log_probability_leaves_the_named_label():
    tokens = [{"token": "B", "top_logprobs": [{"token": "B", "logprob": math.nan}]}]
    assert read({"message": {"content": "B"}, "logprobs": {"content": tokens}}) == [0, 1, 0, 0]


def test_option_orders_cancel_a_favourite_letter_and_the_vlm_may_clear(tmp_path):
    with model_server() as http:

        def scores(letter, **settings):
            http.choice = {"message": {"content": letter}}
            _, policy, options = tiny(vlm=http.url, **settings)
            return Backend(policy, options, CPU).second_stage(footage()).tolist()

        assert scores("A") == [1, 0, 0, 0, 0]
        assert scores("A", vlm_orders=2) == [0.5, 0.5, 0, 0, 0]
        assert scores("A", vlm_orders=20) == [0.25, 0.25, 0.25, 0.25, 0]
        assert scores("E", vlm_clears=True) == [0, 0, 0, 0, 1]


@pytest.mark.parametrize(
    "text",
    [
        "C",
        " C.",
        "**C**",
        "(C) Violence",
        "Answer: C",
        "The answer is C.",
        "violence",
        "C - Violence",
        "C (Violence)",
        "Option C",
        "The correct answer is C.",
        "Based on the frames, the best option is **C**",
        "<think>A. no, B. no</think>\nC",
        "C\nsince",
        '"C"',
        "C, Violence",
        '{"answer": "C"}',
        "<answer>C</answer>",
        "\\boxed{C}",
        "<|begin_of_box|>C<|end_of_box|>",
        "C. A man hits another.",
        "C. Violence: abuse, an arrest, an assault, fighting or shooting",
        "Two men wrestle on the floor of a shop, and nothing burns or is taken from it.\n\nAnswer: C",
        "I would rule out option A. The answer is C.",
        "A. Destruction\nB. PropertyCrime\nC. Violence\nD. RoadAccidents\nThe answer is C",
    ],
)
def test_answers_that_name_a_class(text):
    assert read({"message": {"content": text}}) == [0, 0, 1, 0]


@pytest.mark.parametrize(
    "text",
    [
        *["", None, "A man walks by", "E", "I cannot tell.", "No violence here", "A or B", "Cars"],
        *["I would rule out option A.", "The answer is not A.", "Is the answer A?", "A, B"],
        *["A. Destruction does not fit.", "Answer: A\nWait, it is C.", "<think>The answer is A"],
        "A. Destruction\nB. PropertyCrime\nC. Violence\nD. RoadAccidents",
    ],
)
def test_answers_that_name_no_class(text):
    with pytest.raises(Failure, match="names no class"):
        read({"message": {"content": text}})


def test_log_probabilities_are_used():
    top = [
        {"token": t, "logprob": math.log(p)}
        for t, p in [(" B", 0.5), ("B", 0.1), ("A", 0.2), ("The", 0.2)]
    ]
    choice = {
        "message": {"content": " B"},
        "logprobs": {"content": [{"token": " B", "top_logprobs": top}]},
    }
    assert read(choice) == approx([0.25, 0.75, 0, 0])


@pytest.mark.parametrize("context", [4096, 16384])
def test_a_server_that_drops_frames_is_refused(context):
    def intervene(request):
        frames = len(request["messages"][0]["content"]) // 2
        usage = {"prompt_tokens": 100 + 1000 * min(frames, context // 1000)}
        return 200, says("C")[1] | {"usage": usage}

    with model_server() as http:
        http.intervene = intervene
        with pytest.raises(Refusal, match="drops frames") if context == 4096 else nullcontext():
            assert backend(http.url, vlm_frames=8).check()
