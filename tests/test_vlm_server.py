"""A VLM behind a model server: its dialects, its failures, and its secrets."""

import base64
import math
import ssl
import time
from contextlib import nullcontext
from email.utils import formatdate
from types import SimpleNamespace

import grpc
import pytest
from helpers import (
    QUESTIONS,
    chat_reply,
    jpegs_in,
    model_server,
    noise_stills,
    run_command,
    run_experiment,
    serving,
    table,
    tiny,
)
from lamps import lamp, states
from pytest import approx

from fedgate import vlm
from fedgate.backends import remote, reply
from fedgate.backends.backend import Backend
from fedgate.backends.failure import Failure, Kind
from fedgate.beyond.precision import CPU
from fedgate.config import Policy, Refusal
from fedgate.experiment import answers, report
from fedgate.proto import fedgate_pb2 as pb
from fedgate.proto import wire
from fedgate.screening import report as screening_report
from fedgate.screening import run as screen

pytestmark = pytest.mark.usefixtures("no_plots")


def backend(url, **settings):
    return Backend(*tiny(vlm=url, **settings)[1:], CPU)


def read(choice, question=QUESTIONS[0]):
    return reply.probabilities({"finish_reason": "stop"} | choice, question.options)


def run_vlm(scenes, out, url):
    run_experiment(data=scenes.data, cache=scenes.cache, out=out, vlm=url, systems="vlm")


def finished(reason, words="C", **more):
    return 200, {"choices": [{"finish_reason": reason, "message": {"content": words}} | more]}


def labels(out):
    return [row["predicted"] for row in table(out / "predictions/vlm.csv")]


@pytest.fixture
def waits(monkeypatch):
    """The seconds that FedGate waits for a model server, which then take no time."""
    seconds = []
    clock = SimpleNamespace(sleep=seconds.append, time=time.time, monotonic=time.monotonic)
    monkeypatch.setattr(remote, "time", clock)
    return seconds


@pytest.fixture
def http():
    with model_server() as server:
        yield server


@pytest.fixture
def requests_for(http, tmp_path):
    """Asks one question as a new run in the same folder would. Returns the requests that it took."""

    def ask(stills, question=QUESTIONS[1], **settings):
        before = len(http.requests)
        answers.CachedVLM([], tiny(vlm=http.url, out=tmp_path, **settings)).ask(stills, [question])
        return len(http.requests) - before

    return ask


def test_an_answer_is_stored_by_its_frames_and_its_question(requests_for):
    assert requests_for(noise_stills()) == 1
    assert requests_for(noise_stills()) == 0
    assert requests_for(noise_stills(seed=1)) == 1
    assert requests_for(noise_stills(), QUESTIONS[0]) == 1


def test_a_stored_answer_that_is_cut_off_is_asked_again(requests_for, tmp_path):
    requests_for(noise_stills())
    (stored,) = tmp_path.glob("cache/[!t]*")  # all but the trial's answer
    stored.write_text("[0.0, 0")
    assert requests_for(noise_stills()) == 1


def test_a_model_of_another_name_is_asked_again(requests_for, http):
    requests_for(noise_stills())
    http.model = "another"
    assert requests_for(noise_stills()) == 1


def test_nothing_in_a_models_entry_counts_but_its_id(requests_for, http):
    http.listing = {"data": [{"id": "another:latest", "created": 1}, {"id": "other"}]}
    assert requests_for(noise_stills(), vlm_model="another") == 1
    http.listing["data"][0] |= {"created": 2, "status": {"value": "loaded"}}
    assert requests_for(noise_stills(), vlm_model="another") == 0


@pytest.mark.parametrize(
    "listing", [(404, "no"), (500, "no"), (200, {"data": []}), (200, "<html>")]
)
def test_a_server_that_lists_no_models_works_with_a_name(requests_for, http, waits, listing):
    http.listing_status, http.listing = listing
    assert requests_for(noise_stills(), vlm_model="mine") == 1
    assert http.requests[0]["model"] == "mine" and not waits
    with pytest.raises(Refusal):
        requests_for(noise_stills())


@pytest.mark.parametrize("change", ["listing", "reply", "trial"])
def test_a_change_of_model_stops_the_run_and_is_not_cached(http, tmp_path, change):
    def reply_as(model, words="C"):
        http.intervene = lambda request: (200, chat_reply(words)[1] | {"model": model})

    reply_as("first")
    cached = answers.CachedVLM([], tiny(vlm=http.url, out=tmp_path))
    if change == "trial":
        reply_as("first", "D")
    else:
        cached.ask(noise_stills(seed=1), QUESTIONS[:1])
        reply_as("second" if change == "reply" else "first")
        http.model = "second" if change == "listing" else http.model
    stored = set(tmp_path.glob("cache/*"))
    with pytest.raises(Refusal, match="has changed"):
        cached.ask(noise_stills(), QUESTIONS[:1])
    assert set(tmp_path.glob("cache/*")) == stored


def test_an_untrusted_certificate_is_named_with_its_remedy(http, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=gpu -addext subjectAltName=IP:127.0.0.1"
    run_command(*make.split(), "-keyout", key, "-out", certificate).check_returncode()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    accept = http.get_request
    http.get_request = lambda: (context.wrap_socket(accept()[0], server_side=True), None)
    url = http.url.replace("http", "https")
    with pytest.raises(Failure, match="not trusted: set SSL_CERT_FILE") as raised:
        backend(url).check()
    assert raised.value.kind is Kind.SETUP
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert backend(url).check()


def test_a_model_that_answers_the_trial_differently_is_asked_again(requests_for, http):
    requests_for(noise_stills())
    http.intervene = lambda request: chat_reply("B")
    assert requests_for(noise_stills()) == 1


def test_a_model_that_the_server_does_not_list_is_refused(requests_for, http):
    http.listing = {"data": [{"id": "another:latest"}, {"id": "other"}]}
    with pytest.raises(Refusal, match="with --vlm-model"):
        requests_for(noise_stills(), vlm_model="stand-in")


def test_the_form_of_a_request(requests_for, http):
    requests_for(noise_stills())
    (request,) = http.requests
    parts = request["messages"][0]["content"]
    assert [part["type"] for part in parts] == ["text", "image_url", "text", "image_url", "text"]
    assert jpegs_in(request) == noise_stills().jpegs
    assert request["temperature"] == 0
    assert request["top_logprobs"] == 20
    assert "max_tokens" not in request  # a model may think for as long as it needs


@pytest.mark.parametrize(
    "intervene, kept",
    [
        (lambda r: "logprobs" in r and (400, {}), {"temperature"}),
        (lambda r: "logprobs" in r and (403, {}), {"temperature"}),
        (lambda r: r.get("top_logprobs", 0) > 5 and (422, {}), {"temperature", "logprobs"}),
        (lambda r: "temperature" in r and (400, {}), set()),
        (lambda r: {"temperature", "max_tokens", "logprobs"} & r.keys() and (400, {}), set()),
    ],
)
def test_the_trial_finds_what_a_server_takes(intervene, kept):
    with model_server() as http:
        http.intervene, http.listing = intervene, [{"id": "in a bare list"}]
        ready = backend(http.url)
        ready.check()
        assert ready.ask(noise_stills(), QUESTIONS[1:]) == [[0, 0, 1, 0]]
    (request,) = http.requests
    assert request.keys() & {"temperature", "max_tokens", "logprobs"} == kept


def test_a_server_with_no_model_yet_is_waited_for(http, tmp_path):
    http.listing = {"data": None}
    with serving(tmp_path, vlm=http.url) as hub:
        assert "no model yet" in hub.service.vlm_problem()
        http.listing = None
        assert hub.service.vlm_problem() == ""


@pytest.mark.parametrize("name", [None, "stand-in"])
def test_sites_are_told_that_the_model_server_is_down_before_they_send(tmp_path, name):
    with model_server() as http, serving(tmp_path, vlm=http.url, vlm_model=name) as hub:
        http.shutdown()
        http.server_close()
        assert "does not answer" in hub.service.vlm_problem()


def test_a_bad_key_is_refused_at_the_start(http, tmp_path):
    http.intervene = lambda request: (401, {})
    with pytest.raises(Refusal, match="set FEDGATE_VLM_KEY"), serving(tmp_path, vlm=http.url):
        pass


@pytest.mark.parametrize("key", ["sesame-key\r", ""])
def test_no_failure_gives_a_secret_away(scenes, tmp_path, monkeypatch, capsys, waits, key):
    monkeypatch.setenv("FEDGATE_VLM_KEY", key)
    echo = "your secret is " + ("sesame-key, or sesame-password" if key else "sesame-password")
    failures = [(code, {"error": echo}) for code in (503, 429, 400, 401, 404)]
    failures += [chat_reply(echo), (200, {"x": echo}), (200, {"error": echo})]
    failures += [
        (400, {"error": f"content_filter {echo}"}),
        finished(echo),
        finished("length", echo),
    ]
    with model_server() as http:
        url = http.url.replace("//", "//user:sesame-password@") + "?token=sesame-query"
        for failure in failures:
            http.intervene = lambda request, failure=failure: not request["is_trial"] and failure
            try:
                run_vlm(scenes, tmp_path, url)
            except Refusal as refusal:
                print(refusal)
        basic = "Basic " + base64.b64encode(b"user:sesame-password").decode()
        assert http.requests[0]["authorization"] == ("Bearer sesame-key" if key else basic)

        heard, codes = [], set()
        with serving(tmp_path / "hub", vlm=url) as hub:
            connection, hub.service.gate = wire.Connection(hub.options()), b"trained"
            for failure in failures:
                http.intervene = lambda request, failure=failure: failure
                try:
                    verdict = connection.call("Classify", pb.Frames(**vars(noise_stills())))
                    assert not verdict.predicted
                except grpc.RpcError as error:
                    heard.append(error.details())
                    codes.add(error.code().name)
                hub.service.backend.trial = []
                heard.append(connection.call("Describe", pb.Empty()).vlm_problem)
            http.shutdown()
            http.server_close()
            heard.append(connection.call("Describe", pb.Empty()).vlm_problem)
    assert all(heard) and codes == {"ABORTED", "INVALID_ARGUMENT", "UNAVAILABLE"}
    stored = [file.read_bytes().decode("latin-1") for file in tmp_path.rglob("*") if file.is_file()]
    assert not any(
        "sesame" in text or f"127.0.0.1:{http.server_port}" in text for text in heard + stored
    )
    terminal = capsys.readouterr().out
    assert "sesame" not in terminal and "is ***" in terminal


ERROR = {"code": 502, "message": "Provider disconnected"}
PASSING_FAULTS = [
    ((429, {}), "HTTP 429"),
    ((200, {"error": ERROR}), "HTTP 502.*Provider disconnected"),
    (finished("error", error=ERROR), "HTTP 502.*Provider disconnected"),
    (finished("abort"), "did not finish its reply.*abort"),
    ((200, {"choices": []}), "did not finish its reply"),
    (finished(None, ""), "did not finish its reply"),
]
LASTING_FAULTS = [
    ((400, {}), "HTTP 400"),
    ((403, {"error": {"code": 403, "message": "Key limit exceeded"}}), "HTTP 403"),
    ((200, {"error": {"code": 401}}), "HTTP 401"),
    (finished("length"), "cut off"),
]


@pytest.mark.parametrize("fault, _", PASSING_FAULTS)
def test_a_passing_fault_is_retried(http, tmp_path, waits, fault, _):
    http.intervene = lambda request: len(http.requests) == 1 and fault
    cached = answers.CachedVLM([], tiny(vlm=http.url, out=tmp_path))
    assert cached.ask(noise_stills(), QUESTIONS[1:]) == [[0, 0, 1, 0]]
    assert waits == [1]


@pytest.mark.parametrize("fault, cause", PASSING_FAULTS + LASTING_FAULTS)
def test_a_fault_of_the_server_stops_the_run_and_a_rerun_goes_on(
    scenes, tmp_path, waits, monkeypatch, fault, cause
):
    monkeypatch.setattr(report, "build", lambda out: None)
    with model_server() as http:
        http.intervene = lambda request: len(http.requests) > 6 and fault
        with pytest.raises(Refusal, match=f"{cause}.*The same command resumes"):
            run_vlm(scenes, tmp_path, http.url)
        assert not (tmp_path / "predictions").exists()
        http.intervene = lambda request: None
        http.requests.clear()
        run_vlm(scenes, tmp_path, http.url)
    assert labels(tmp_path) == ["Violence"] * 7
    assert len(http.requests) == 2 * 7 - 6  # two questions a video


@pytest.mark.parametrize("as_date", [False, True])
def test_a_rate_limit_is_waited_out_for_as_long_as_the_server_asks(
    scenes, tmp_path, waits, as_date
):
    with model_server() as http:
        http.retry_after = formatdate(time.time() + 800, usegmt=True) if as_date else "800"
        http.intervene = lambda request: len(http.requests) % 2 and (429, {})
        run_vlm(scenes, tmp_path, http.url)
    assert labels(tmp_path) == ["Violence"] * 7
    assert len(waits) == 14 and all(100 < seconds <= 800 for seconds in waits)


def test_a_wait_beyond_reason_stops_the_run_at_once(scenes, tmp_path, waits):
    with model_server() as http, pytest.raises(Refusal, match="HTTP 429"):
        http.retry_after = "86400"
        http.intervene = lambda request: not request["is_trial"] and (429, {})
        run_vlm(scenes, tmp_path, http.url)
    assert not waits


def test_no_class_for_the_extra_question_does_not_cost_the_answer(scenes, tmp_path):
    def intervene(request):
        has_normal = "NormalVideos" in request["messages"][0]["content"][-1]["text"]
        return not request["is_trial"] and chat_reply("E" if has_normal else "None of these.")

    with model_server() as http:
        http.intervene = intervene
        run_vlm(scenes, tmp_path, http.url)
    assert labels(tmp_path) == ["NormalVideos"] * 7


NO_CLASS = [
    chat_reply("None of these."),
    finished("stop", None, message={"content": None, "refusal": "I cannot help with that."}),
    (400, {"error": {"message": "The response was filtered", "code": "content_filter"}}),
    (403, {"error": {"code": 403, "message": "your input was flagged"}}),
    (200, {"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT"}]}),
]


def refuse_the_first_video(http, form):
    def intervene(request):
        return not request["is_trial"] and jpegs_in(request) == jpegs_in(http.requests[0]) and form

    http.intervene = intervene


@pytest.mark.parametrize("form", NO_CLASS)
def test_no_class_is_final_and_costs_only_its_video(http, scenes, tmp_path, form):
    refuse_the_first_video(http, form)
    run_vlm(scenes, tmp_path, http.url)
    assert labels(tmp_path) == ["", *["Violence"] * 6]
    text = (tmp_path / "report.md").read_text()
    assert "named no class for 1 videos in vlm" in text and "| vlm | DestructionTest000 |" in text
    asked = len(http.requests)
    run_vlm(scenes, tmp_path, http.url)
    assert len(http.requests) == asked


@pytest.mark.parametrize("form", [NO_CLASS[0], NO_CLASS[3]])
def test_an_event_with_no_class_stays_flagged_is_sent_once_and_expires(service, tmp_path, form):
    refuse_the_first_video(service.http, form)
    lamp(tmp_path / "cams/later.mp4", [(0, 2)], rate=15)
    out = tmp_path / "site"
    for keep_days in (30, 0):
        screen.run([tmp_path / "cams"], service.options(out=out, device="cpu", keep_days=keep_days))
    assert len(service.received) == 2 and not list(out.rglob("*.jpg"))
    predicted = {name: line.get("predicted") for name, line in states(out).items()}
    assert predicted == {"bright.mp4": None, "dark.mp4": "NormalVideos", "later.mp4": "Violence"}
    screening_report.build(out)
    assert [row["class"] for row in table(out / "events.csv")] == ["Violence", ""]
    assert "names no class for 1 of its events" in (out / "report.md").read_text()


@pytest.mark.parametrize("second, outcome", [("B", nullcontext()), ("Hm", pytest.raises(Failure))])
def test_a_reply_that_was_cut_off_is_retried_and_never_read(http, second, outcome):
    ready = backend(http.url)
    ready.check()
    http.intervene = lambda r: chat_reply(second) if "response_format" in r else finished("length")
    with outcome:
        assert ready.ask(noise_stills(), QUESTIONS[1:]) == [[0, 1, 0, 0]]


@pytest.mark.parametrize("takes_a_schema", [True, False])
def test_other_words_get_a_second_question(http, takes_a_schema):
    def intervene(request):
        if len(request["messages"]) == 1:
            return chat_reply("The video shows C. Violence")
        if "response_format" in request:
            return chat_reply('{\n"answer":\n"B"\n}') if takes_a_schema else (400, {})
        return chat_reply("B")

    ready = backend(http.url)
    ready.check()
    http.intervene = intervene
    assert ready.ask(noise_stills(), QUESTIONS[1:]) == [[0, 1, 0, 0]]
    schema = http.requests[1]["response_format"]["json_schema"]["schema"]
    assert schema["properties"]["answer"]["enum"] == list("ABCD")
    assert len(http.requests) == (2 if takes_a_schema else 3)


def test_a_slightly_other_trial_answer_keeps_the_stored_answers(tmp_path):
    def requests_so_far(unlikely):
        top = [{"token": "A", "logprob": -0.001}, {"token": "B", "logprob": unlikely}]
        choice = {
            "message": {"content": "A"},
            "logprobs": {"content": [{"token": "A", "top_logprobs": top}]},
        }
        http.intervene = lambda request: (200, {"choices": [choice]})
        answers.CachedVLM([], tiny(vlm=http.url, out=tmp_path)).ask(noise_stills(), QUESTIONS[:1])
        return len(http.requests)

    with model_server() as http:
        assert list(map(requests_so_far, [-12.0, -12.125, -11.8, -6.0, -12.0])) == [1, 1, 1, 2, 2]


@pytest.mark.parametrize("status", [400, 500, 200])
def test_a_server_that_takes_no_images_is_refused(http, status):
    def intervene(request):
        images = len(jpegs_in(request))  # as Ollama's text-only models count them
        usage = {"prompt_tokens": 105 + 7 * len(request["messages"][0]["content"])}
        return status if images else 200, chat_reply("B")[1] | {"usage": usage}

    http.intervene = intervene
    with pytest.raises(Failure, match="takes no images") as raised:
        backend(http.url).check()
    assert raised.value.kind is Kind.SETUP and not http.requests


def test_a_server_that_fails_on_everything_is_only_busy():
    with model_server() as http, pytest.raises(Failure) as raised:
        http.intervene = lambda request: (500, {})
        backend(http.url).check()
    assert raised.value.kind is Kind.TRANSIENT


def test_the_server_says_which_classes_its_vlm_is_offered(tmp_path, capsys):
    with model_server() as http, serving(tmp_path, vlm=http.url):
        assert "chooses among Destruction, PropertyCrime," in capsys.readouterr().out


def test_a_nan_log_probability_leaves_the_named_label():
    tokens = [{"token": "B", "top_logprobs": [{"token": "B", "logprob": math.nan}]}]
    assert read({"message": {"content": "B"}, "logprobs": {"content": tokens}}) == [0, 1, 0, 0, 0]


def test_option_orders_cancel_a_favourite_letter(http):
    def scores(orders):
        return backend(http.url, vlm_orders=orders).second_stage(noise_stills()).tolist()

    http.choice = {"message": {"content": "A"}}
    assert scores(orders=1) == [1, 0, 0, 0, 0]
    assert scores(orders=2) == [0.5, 0.5, 0, 0, 0]
    assert scores(orders=20) == [0.25, 0.25, 0.25, 0.25, 0]


def test_with_vlm_clears_the_vlm_may_call_a_video_normal(http):
    http.choice = {"message": {"content": "E"}}
    scores = backend(http.url, vlm_clears=True).second_stage(noise_stills())
    assert scores.tolist() == [0, 0, 0, 0, 1]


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
        "<think>A. no, B. no</think>\nC",
        "C\nsince",
        "Two men punch each other.\n\n**C. Violence**",
        "C. Violence\n\nA man hits car B, which is destruction.",
        '{\n  "answer": "C"\n}',
        '"C"',
        "C, Violence",
        '{"answer": "C"}',
        '{"option": "C"}',
        "<answer>C</answer>",
        "\\boxed{C}",
        "<|begin_of_box|>C<|end_of_box|>",
        "C. Violence: abuse, an arrest, an assault, fighting or shooting",
        "Two men wrestle on the floor of a shop, and nothing burns or is taken from it.\n\nAnswer: C",
    ],
)
def test_answers_that_name_a_class(text):
    assert read({"message": {"content": text}}) == [0, 0, 1, 0, 0]


@pytest.mark.parametrize("form", ["{}", "{}.", "**{}**", "The answer is {}", "Answer:\n{}"])
@pytest.mark.parametrize(
    "descriptions",
    [
        tiny().policy.descriptions,
        {
            "Fight": "A fight, or not",
            "Fight club": "B. is it a Fight?",
            "No fight": "no Fight at all",
        },
    ],
)
def test_each_line_of_the_prompt_names_its_own_option(descriptions, form):
    question = vlm.question(list(descriptions), Policy(descriptions))
    option_lines = question.text.splitlines()[1:-1]
    named = [reply.named_option(form.format(line), question.options) for line in option_lines]
    assert named == list(range(len(descriptions)))


@pytest.mark.parametrize(
    "text",
    [
        "",
        None,
        "A man walks by",
        "F",
        "Violence, Destruction",
        "A? No.",
        "I cannot tell.",
        "No violence here",
        "A or B",
        "Cars",
        "I would rule out option A.",
        "The answer is not A.",
        "Is the answer A?",
        "A, B",
        "A?",
        "The wrong answer is B.",
        "Answer: A\nWait.\nAnswer: C",
        "A. Destruction does not fit.",
        "<think>The answer is A",
        "A. Destruction\nB. PropertyCrime\nC. Violence\nD. RoadAccidents",
    ],
)
def test_words_that_are_not_plainly_one_option(text):
    assert not any(read({"message": {"content": text}}))


def test_log_probabilities_are_used():
    top = [
        {"token": t, "logprob": math.log(p)}
        for t, p in [(" B", 0.5), ("B", 0.1), ("A", 0.2), ("The", 0.2)]
    ]
    choice = {
        "message": {"content": " B"},
        "logprobs": {"content": [{"token": " B", "top_logprobs": top}]},
    }
    assert read(choice) == approx([0.25, 0.75, 0, 0, 0])


def test_a_letter_in_the_explanation_lends_no_probabilities():
    def token(text, top):
        return {"token": text, "top_logprobs": [{"token": t, "logprob": -1} for t in top]}

    tokens = [token("A", "A"), token("\n", ""), token("A", "ABC"), token(" fire", "")]
    choice = {"message": {"content": "A\nA fire"}, "logprobs": {"content": tokens}}
    assert read(choice) == [1, 0, 0, 0, 0]


@pytest.mark.parametrize("tokens_a_frame", [15, 128, 1000])
@pytest.mark.parametrize("frames_that_fit", [1, 5, 7, 8])
def test_a_server_that_drops_frames_is_refused(tokens_a_frame, frames_that_fit):
    def intervene(request):
        frames = len(request["messages"][0]["content"]) // 2
        tokens = 124 + 8 * frames + tokens_a_frame * min(frames, frames_that_fit)
        return 200, chat_reply("C")[1] | {"usage": {"prompt_tokens": tokens}}

    refused = pytest.raises(Refusal, match="drops frames")
    with model_server() as http, refused if frames_that_fit < 8 else nullcontext():
        http.intervene = intervene
        assert backend(http.url, vlm_frames=8).check()
