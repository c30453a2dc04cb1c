import json
import math
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import transformers
from helpers import QUESTIONS, noise_images, noise_stills, tiny, write_file
from PIL import Image
from pytest import approx
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from fedgate.backends.backend import Backend
from fedgate.backends.failure import Failure, Kind
from fedgate.backends.generative import qwen_input
from fedgate.backends.local import LocalVLM
from fedgate.beyond import vlm_sampling
from fedgate.beyond.precision import CPU
from fedgate.config import SMALL_VLM, Refusal
from fedgate.experiment import synthetic
from fedgate.runtime import machine
from fedgate.vlm import Question, even_frames, question

SMOL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


@pytest.fixture(scope="module")
def smol():
    return LocalVLM(SMOL, 64, CPU).load()


@pytest.fixture(scope="module")
def qwen_folder(tmp_path_factory):
    """The real architecture and token names, tiny and random."""
    folder, tokenizer = (
        tmp_path_factory.mktemp("qwen"),
        transformers.AutoTokenizer.from_pretrained(SMOL),
    )
    names = {
        "vision_start": "vision_start",
        "vision_end": "vision_end",
        "video": "video_pad",
        "image": "image_pad",
    }
    tokenizer.add_tokens([f"<|{token}|>" for token in names.values()], special_tokens=True)
    tokenizer.chat_template = (
        "<|im_start|>user\n{{ messages[0].content[0].text }}<|im_end|>\n<|im_start|>assistant\n"
    )
    ids = {
        f"{name}_token_id": tokenizer.convert_tokens_to_ids(f"<|{token}|>")
        for name, token in names.items()
    }
    both = {"hidden_size": 32, "intermediate_size": 32, "initializer_range": 0.2}
    text = {
        "vocab_size": len(tokenizer),
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
    }
    text |= {
        "head_dim": 16,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]},
    }
    vision = {"depth": 2, "num_heads": 2, "out_hidden_size": 32, "deepstack_visual_indexes": [0]}
    torch.manual_seed(0)
    config = transformers.Qwen3VLConfig(text_config=both | text, vision_config=both | vision, **ids)
    transformers.Qwen3VLForConditionalGeneration(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def qwen(qwen_folder):
    return LocalVLM(str(qwen_folder), 64, CPU).load()


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("count", [1, 2, 3, 8])
@pytest.mark.parametrize("family", ["smol", "qwen"])
def test_every_frame_reaches_the_model(request, family, count):
    model, images, seconds = (
        request.getfixturevalue(family),
        noise_images(count),
        list(map(float, range(count))),
    )
    short = [Question("Which? A or B", {"x": "x", "y": "y"})]
    shared, _ = model.encode(images, seconds, ["?"])
    token, each = (
        (model.config.image_token_id, count)
        if family == "smol"
        else (model.config.video_token_id, 144 * math.ceil(count / 2))
    )
    assert (shared["input_ids"] == token).sum() == each
    (answer,) = model.ask(images, seconds, short)
    assert sum(answer) == approx(1) and model.ask(images, seconds, short) == [answer]
    for n in range(count):
        changed = [*images[:n], Image.new("RGB", (64, 64), "red"), *images[n + 1 :]]
        assert model.ask(changed, seconds, short)[0] != approx(answer, abs=1e-6)


@pytest.mark.parametrize("family", ["smol", "qwen"])
def test_sharing_the_frames_equals_generating_for_each_prompt(request, family):
    model, images, seconds = request.getfixturevalue(family), noise_images(3, 128), [0.0, 1.0, 2.0]
    for asked, answer in zip(QUESTIONS, model.ask(images, seconds, QUESTIONS), strict=True):
        whole, (own,) = model.encode(images, seconds, [asked.text])
        whole["input_ids"] = torch.cat([whole["input_ids"], own], 1)
        if family == "qwen":
            whole["mm_token_type_ids"] = torch.cat([whole["mm_token_type_ids"], 0 * own], 1)
        done = model.network.generate(
            **whole,
            max_new_tokens=1,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        assert answer == approx(
            model.letter_probabilities(done.logits[0][0], len(asked.options)), abs=1e-4
        )


BLUE = Image.new("RGB", (512, 512), "blue")
WHICH_COLOUR = "Which colour is this?\nA. red\nB. blue\nAnswer with the letter."


def test_smolvlm_input_equals_its_processors(smol, monkeypatch):
    monkeypatch.setattr(smol, "side", 512)
    processor = transformers.Idefics3Processor.from_pretrained(SMOL)
    images = [BLUE]
    asked = WHICH_COLOUR
    content = [
        {"type": "text", "text": "Frame at 0.0 seconds:"},
        {"type": "image"},
        {"type": "text", "text": f"\n{asked}"},
    ]
    prompt = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    official = processor(text=prompt, images=images, do_image_splitting=False, return_tensors="pt")
    shared, (own,) = smol.encode(images, [0.0], [asked])
    assert torch.equal(torch.cat([shared["input_ids"], own], 1), official["input_ids"])
    assert_close(shared["pixel_values"], official["pixel_values"])


def test_smolvlm_sees_colour(smol, monkeypatch):
    monkeypatch.setattr(smol, "side", 512)
    asked = Question(WHICH_COLOUR, {"red": "red", "blue": "blue"})
    ((_, blue),) = smol.ask([BLUE], [0.0], [asked])
    assert blue > 0.6


def test_qwen_patches_equal_its_image_processors(qwen):
    images = noise_images(4, 384)
    official = transformers.Qwen2VLImageProcessorPil(
        patch_size=16, image_mean=0.5, image_std=0.5, do_resize=False
    )
    stills = official(images, return_tensors="pt")["pixel_values"].view(2, 2, 576, 3, 2, 256)[
        ..., 0, :
    ]
    text, ours = qwen_input(images, [0, 1, 2, 3], qwen.config)
    # Time is inside a patch.
    assert_close(ours["pixel_values_videos"], stills.permute(0, 2, 3, 1, 4).reshape(1152, -1))
    assert (
        text.startswith("<0.5 seconds><|vision_start|><|video_pad|>")
        and "<|vision_end|><2.5 seconds>" in text
    )


def test_a_model_that_cannot_be_had_is_refused(tmp_path):
    with pytest.raises(Refusal, match="cannot be loaded.*or none"):
        LocalVLM(str(tmp_path), 64, CPU)


def test_a_model_that_cannot_fit_is_refused_with_advice(tmp_path, monkeypatch):
    # Full size, and no weights: none are touched.
    transformers.Qwen3VLConfig().save_pretrained(tmp_path)
    for free, advice in [
        (20, "try Qwen/Qwen3-VL-4B"),
        (10, "try Qwen/Qwen3-VL-2B"),
        (5, "give --vlm"),
    ]:
        monkeypatch.setattr(machine, "memory", lambda _, free=free: free * 2**30)
        with pytest.raises(
            Refusal, match=rf"in float32 needs \d\d.\d GiB, and {free}.0 are free: {advice}"
        ):
            LocalVLM(str(tmp_path), 64, CPU)


def test_the_two_prompts():
    five, four = (asked.text for asked in QUESTIONS)
    assert "E. NormalVideos" in five and "NormalVideos only if it is clear" in five
    assert "D. RoadAccidents" in four and "Normal" not in four


def test_frames_are_spread_evenly():
    assert even_frames(80, tiny(vlm_frames=4)[1]) == approx([10, 30, 50, 70], abs=1)
    assert even_frames(3, tiny(vlm_frames=8)[1]) == [0, 1, 2]


def test_focus_takes_nearly_all_frames_from_the_suspicious_window():
    focused = vlm_sampling.focus([range(40), range(40, 80)], np.array([0, 0.95]), 21)
    assert sum(frame < 40 for frame in focused) == 1


@pytest.mark.parametrize(
    "width, height, count, grid, pixels",
    [
        (64, 64, 8, [4, 24, 24], [0.32, -0.2, 0.2, -0.39, -0.34]),
        (320, 240, 8, [4, 20, 28], [-0.11, 0.16, -0.33, -0.31, 0.62]),
        (512, 288, 4, [2, 18, 32], [-0.04, -0.62, 0.07, -0.55, 0.46]),
        (90, 160, 2, [1, 32, 18], [0.35, -0.44, -0.66, 0.18, -0.13]),
        (768, 768, 2, [1, 48, 48], [0.8, -0.4, -0.39, -0.37, -0.87]),
    ],
)
def test_qwen_input_equals_its_own_pipelines(width, height, count, grid, pixels):
    """The values are from qwen-vl-utils 0.0.14's fetch_video, and then Qwen3VLVideoProcessor."""
    frames = np.random.default_rng(0).integers(0, 256, (count, height, width, 3), np.uint8)
    images, config = list(map(Image.fromarray, frames)), transformers.Qwen3VLConfig()
    text, ours = qwen_input(images, list(range(count)), config)
    values = ours["pixel_values_videos"].flatten()
    assert ours["video_grid_thw"].tolist() == [grid]
    assert values[1000 :: len(values) // 5][:5].tolist() == approx(pixels, abs=0.015)
    assert text.count("<|video_pad|>") >= 128 * count / 2


@pytest.mark.parametrize(
    "fail",
    [
        Mock(side_effect=torch.OutOfMemoryError),
        Mock(side_effect=torch.AcceleratorError("CUDA error: out of memory")),
        Mock(side_effect=RuntimeError("MPS backend out of memory")),
        lambda *_, **__: torch.empty(10**14),
    ],
)
def test_running_out_of_memory_while_loading_can_be_retried(qwen_folder, monkeypatch, fail):
    backend = Backend(*tiny(vlm=str(qwen_folder))[1:], CPU)
    with monkeypatch.context() as patch, pytest.raises(Failure, match="ran out of") as raised:
        patch.setattr(backend.model.model_class, "from_pretrained", fail)
        backend.ask(noise_stills(), QUESTIONS)
    assert raised.value.kind is Kind.TRANSIENT
    assert sum(backend.ask(noise_stills(), QUESTIONS)[0]) == approx(1)


def test_a_mixture_of_experts_is_qwen_too(qwen_folder, tmp_path):
    dense = json.loads((qwen_folder / "config.json").read_text())
    experts = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
    parts = {name: dense[name] for name in dense if name.endswith(("_config", "_token_id"))}
    parts["text_config"] |= experts
    del parts["text_config"]["model_type"], parts["vision_config"]["model_type"]
    config = transformers.Qwen3VLMoeConfig(**parts)
    transformers.Qwen3VLMoeForConditionalGeneration(config).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(qwen_folder).save_pretrained(tmp_path)
    assert Backend(*tiny(vlm=str(tmp_path))[1:], CPU).check()


def test_a_thinking_checkpoint_is_scored_after_its_thoughts(qwen, monkeypatch):
    monkeypatch.setattr(qwen.tokenizer, "chat_template", qwen.tokenizer.chat_template + "<think>\n")
    assert qwen.tokenizer.decode(qwen.tokens("?")).endswith("</think>\n\n")


def trial(folder):
    return Backend(*tiny(vlm=str(folder))[1:], CPU).check()


def test_a_checkpoint_is_known_by_its_content_and_not_by_its_times(qwen_folder, tmp_path):
    folder = shutil.copytree(qwen_folder, tmp_path / "again", copy_function=shutil.copyfile)
    assert trial(folder) == trial(qwen_folder)
    weights = load_file(folder / "model.safetensors")
    save_file(
        {name: 0.99 * tensor for name, tensor in weights.items()}, folder / "model.safetensors"
    )
    assert trial(folder) != trial(qwen_folder)


def test_a_checkpoint_with_missing_weights_is_refused_at_the_trial(qwen_folder, tmp_path):
    assert trial(qwen_folder)
    file = shutil.copytree(qwen_folder, tmp_path / "renamed") / "model.safetensors"
    renamed = {name.replace("mlp", "ffn"): tensor for name, tensor in load_file(file).items()}
    save_file(renamed, file)
    with pytest.raises(Refusal, match="lack weights, such as .*mlp"):
        trial(file.parent)


def test_a_quantized_checkpoint_without_its_library_is_refused_at_the_trial(qwen_folder, tmp_path):
    file = shutil.copytree(qwen_folder, tmp_path / "quantized") / "config.json"
    four_bits = {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}
    file.write_text(json.dumps(json.loads(file.read_text()) | four_bits))
    with pytest.raises(Refusal, match="cannot be loaded.*(bitsandbytes|accelerate)"):
        trial(file.parent)


def test_a_checkpoint_without_its_vocabulary_is_refused_at_the_trial(qwen_folder, tmp_path):
    folder = shutil.copytree(qwen_folder, tmp_path / "copied")
    (folder / "tokenizer.json").unlink()
    write_file(folder / "tokenizer_config.json", '{"tokenizer_class": "GemmaTokenizer"}')
    with pytest.raises(Refusal, match="no vocabulary"):
        trial(folder)


def test_siglip_equals_its_processor_and_names_the_demos_scenes():
    model, rng = LocalVLM(SMALL_VLM, 512, CPU).load(), np.random.default_rng(1)
    policy = tiny(classes=synthetic.CLASSES_FILE).policy
    asked = question(policy.classes.anomalies, policy)
    frames = [synthetic.scene(name, rng)[10].resize((120, 90)) for name in asked.options]
    answers = [model.ask([frame], [0.0], [asked])[0] for frame in frames]
    assert np.argmax(answers, 1).tolist() == [0, 1, 2, 3]
    captions = [f"cctv footage of {words}." for words in asked.options.values()]
    tokens = model.tokenizer(captions, padding="max_length", max_length=64, return_tensors="pt")[
        "input_ids"
    ]
    pixels = transformers.SiglipImageProcessorPil.from_pretrained(SMALL_VLM)(
        frames[1], return_tensors="pt"
    )
    assert answers[1] == approx(
        model.network(tokens, **pixels).logits_per_image[0].softmax(0).tolist(), abs=1e-4
    )
