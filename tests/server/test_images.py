"""Images in chat and /generate, with the prefix cache, ranks and weight updates."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from e2e.vision_models import END, PLACEHOLDER, START, TINY_VL, expand, generate, make_vision_model
from harness import serve
from image.pictures import data_url, picture
from PIL import Image
from server.calls import CHAT, SGLANG, error_of
from tokenizers import Tokenizer, decoders, models
from waybill import Client

MARKED = "<|IMAGE_START|><|image@placeholder|><|IMAGE_END|>"
TEMPLATE = (
    "{% for part in messages[0].content %}"
    "{{ part.text if part.type == 'text' else '" + MARKED + "' }}"
    "{% endfor %}"
)
FLAGS = ["--threads", 1, "--enable-return-routed-experts"]
WIDE, TALL = picture(56, 84, 1), picture(112, 56, 2)


def write_tokenizer(folder):
    """Each ASCII character is the token of its code."""
    names = [chr(code) for code in range(128)] + [f"<{code}>" for code in range(128, PLACEHOLDER)]
    tokenizer = Tokenizer(models.BPE({name: token for token, name in enumerate(names)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(["<|IMAGE_PLACEHOLDER|>", "<|IMAGE_START|>", "<|IMAGE_END|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    make_vision_model(TINY_VL).save_pretrained(folder)
    write_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def vision(folder, device):
    with serve(folder, "--device", device, *FLAGS) as server:
        yield server


def sample(server, parts, **body):
    """What must not depend on how a request was served, and its cached tokens."""
    sampling = {"max_new_tokens": 6, "sampling_seed": 1}
    info = generate(server, parts, sampling, return_routed_experts=True, **body)["meta_info"]
    return (info["output_token_logprobs"], info["routed_experts"]), info["cached_tokens"]


def image_part(image):
    return {"type": "image_url", "image_url": {"url": data_url(image)}}


def test_chat_text_and_ids_give_one_prompt(vision):
    ids = [*b"a", START, *[PLACEHOLDER] * 6, END, *b"bc", START, *[PLACEHOLDER] * 8, END]
    urls = [data_url(WIDE), data_url(TALL)]
    texts = [{"type": "text", "text": text} for text in ("a", "bc")]
    messages = [
        {"role": "user", "content": [texts[0], image_part(WIDE), texts[1], image_part(TALL)]}
    ]
    body = {"max_tokens": 5, "temperature": 0, "ignore_eos": True, "return_meta_info": True}
    body |= {"messages": messages, "return_routed_experts": True, "logprobs": True}
    chat = vision.post(CHAT, **body)
    assert chat["usage"]["prompt_tokens"] == len(ids)
    expected = chat["choices"][0]["meta_info"]
    infos = [vision.post(CHAT, **body, input_ids=ids)["choices"][0]["meta_info"]]

    body = {"sampling_params": {"max_new_tokens": 5, "temperature": 0, "ignore_eos": True}}
    body |= {"return_routed_experts": True, "return_logprob": True}
    for prompt in ({"input_ids": ids}, {"text": f"a{MARKED}bc{MARKED}"}):
        infos.append(vision.post(SGLANG, **body, **prompt, image_data=urls)["meta_info"])
    batch = vision.post(SGLANG, **body, input_ids=[[1], ids], image_data=[None, urls])
    for info in [*infos, batch[1]["meta_info"]]:
        for key in ("prompt_tokens", "output_token_logprobs", "routed_experts"):
            assert info[key] == expected[key]


def test_images_of_one_size_never_share_a_page(vision):
    original = picture(280, 308, 3)
    pixels = np.array(original)
    pixels[-1, -1, -1] ^= 1
    first, cached = sample(vision, [70, original, 30])
    assert cached < 128
    assert sample(vision, [70, original, 30]) == (first, 192)
    assert sample(vision, [70, Image.fromarray(pixels), 30])[1] == 64

    blank = Image.new("RGB", (224, 336))
    assert expand([70, blank]) == expand([70, blank.transpose(Image.Transpose.TRANSPOSE)])
    tall, _ = sample(vision, [70, blank])
    wide, cached = sample(vision, [70, blank.transpose(Image.Transpose.TRANSPOSE)])
    assert (cached, wide != tall) == (64, True)
    assert sample(vision, [70, blank]) == (tall, 128)  # A hit that ends inside the image.


def test_a_chat_does_not_reuse_the_pages_of_another_image_of_its_size(vision):
    def chat(image, salt):
        content = [image_part(image), {"type": "text", "text": "a" * 70}]
        body = {"messages": [{"role": "user", "content": content}], "cache_salt": salt}
        return vision.post(CHAT, **body, max_tokens=4, seed=1, logprobs=True)["choices"]

    images = [picture(56, 84, seed) for seed in (4, 5)]
    cold = [chat(image, f"cold {i}") for i, image in enumerate(images)]
    assert cold[0] != cold[1]
    assert [chat(image, "warm") for image in images * 2] == cold * 2


def test_what_cannot_be_served_gets_a_400(vision, server):
    def chat(part):
        return CHAT, {"messages": [{"role": "user", "content": [part]}]}

    url, place = data_url(WIDE), [START, PLACEHOLDER, END]
    remote = {"type": "image_url", "image_url": {"url": f"{vision.url}/cat.png"}}
    for (path, body), fault in [
        (chat({"type": "video_url", "video_url": {"url": url}}), "a video's frames as images"),
        (chat(remote), "fetches no URL"),
        (chat({"type": "image_url"}), "must be a string"),
        (chat(image_part(picture(500, 500))), "the context length is 256"),
        (chat({"type": "text", "text": MARKED}), "places for 1 images, but the request has 0"),
        ((SGLANG, {"input_ids": place, "video_data": url}), "video_data"),
        ((SGLANG, {"input_ids": place, "image_data": "cat.png"}), "opens no file"),
        ((SGLANG, {"input_ids": place, "image_data": url[:200]}), "PNG is broken"),
        ((SGLANG, {"input_ids": place, "image_data": [url, url]}), "the request has 2"),
        ((SGLANG, {"input_ids": [START, *place[1:2], *place[1:]], "image_data": url}), "give it 6"),
    ]:
        assert fault in error_of(vision.http.post(path, json=body))["message"]
    refusal = server.http.post(SGLANG, json={"text": "a", "image_data": url})
    assert "takes no images" in error_of(refusal)["message"]


def test_the_processors_range_of_pixels_is_obeyed(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    size = {"shortest_edge": 28 * 28, "longest_edge": 9 * 28 * 28}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"size": size}))
    with serve(tmp_path, "--device", "cpu", *FLAGS) as server:
        for side, cells in ((20, 1), (300, 9)):
            reply = server.post(SGLANG, text=MARKED, image_data=data_url(picture(side, side)))
            assert reply["meta_info"]["prompt_tokens"] == cells + 2


@pytest.mark.parametrize("layers", [None, [[list(range(6)), list(range(6, 12))]] * 2])
def test_ranks_give_the_bits_of_one(folder, layers, tmp_path):
    """By default each rank has a part of both groups. Here one may lack a group too."""
    flags = [folder, "--device", "cpu", "--quantization", "w4afp8", *FLAGS]
    ranks = ["--data-parallel-size", 2, "--enable-expert-parallel", "--max-dispatch-tokens", 16]
    if layers:
        (tmp_path / "placement.json").write_text(json.dumps({"layers": layers}))
        ranks += ["--expert-placement", tmp_path / "placement.json"]
    prompts = [[30], [3, WIDE, 20], [TALL, WIDE], [9, TALL]]
    with serve(*flags) as one, serve(*flags, *ranks) as two, ThreadPoolExecutor() as pool:
        expected = [sample(one, parts) for parts in prompts]
        assert list(pool.map(lambda parts: sample(two, parts), prompts)) == expected


def test_an_update_and_a_release_void_the_last_images_features(folder, device, tmp_path):
    model = make_vision_model(TINY_VL)
    changed = {
        name: tensor.neg_()
        for name, tensor in model.state_dict().items()
        if name.endswith(("attn.qkv.weight", "vision_moe.gate.weight"))
    }
    model.save_pretrained(tmp_path)
    parts = [60, WIDE, 3]
    with serve(tmp_path, "--device", device, *FLAGS) as server:
        expected, _ = sample(server, parts)
    with serve(folder, "--device", device, *FLAGS) as server, Client(server.url) as client:
        before, _ = sample(server, parts)
        client.update_weights(changed.items())
        assert sample(server, parts) == (expected, 0)
        client.release_memory()
        client.restore_memory()
        assert sample(server, parts) == (expected, 0)
        client.update_weights_from_disk(folder)
        assert sample(server, parts) == (before, 0)
        assert before != expected
