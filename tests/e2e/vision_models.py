"""ERNIE 4.5 VL with random weights, and rollouts with images from the real server."""

from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import torch
from e2e.random_models import TINY, randomize
from e2e.rollouts import SMALL_ENGINE, Rollout, make_rollout
from harness import Server, read_trace, replay_flags, serve
from image.pictures import data_url, picture
from PIL.Image import Image
from transformers import (
    AutoModelForImageTextToText,
    Ernie4_5_VLMoeConfig,
    Ernie4_5_VLMoeImageProcessorPil,
    PreTrainedModel,
)

PLACEHOLDER, START, END, VIDEO_START, VIDEO_END = IMAGE_TOKENS = range(296, 301)

# The tower's heads are 24 wide, and the image experts are not as wide as the text experts.
TINY_VL = {
    "text_config": TINY
    | {
        "moe_num_experts": 6,
        "moe_k": 2,
        "moe_intermediate_size": [136, 40],
        "rope_parameters": {"rope_theta": 1000.0, "mrope_section": [9, 9, 6]},
    },
    "vision_config": {"depth": 2, "hidden_size": 72, "num_heads": 3, "intermediate_size": 152},
    "image_token_id": PLACEHOLDER,
    "image_start_token_id": START,
    "image_end_token_id": END,
    "video_start_token_id": VIDEO_START,
    "video_end_token_id": VIDEO_END,
}


def make_vision_model(settings: dict, device: str = "cpu") -> PreTrainedModel:
    """A seeded bf16 model."""
    with torch.device(device):
        model = AutoModelForImageTextToText.from_config(
            Ernie4_5_VLMoeConfig(**deepcopy(settings)),
            dtype=torch.bfloat16,
            experts_implementation="eager",
        )
    return randomize(model)


def process(images: list[Image]) -> dict[str, torch.Tensor]:
    return dict(Ernie4_5_VLMoeImageProcessorPil()(images, return_tensors="pt")) if images else {}


def expand(parts: list[int | Image]) -> list[int]:
    """A prompt in which each number stands for so many random tokens."""
    generator = torch.Generator().manual_seed(0)
    prompt = []
    for part in parts:
        if isinstance(part, int):
            prompt += torch.randint(PLACEHOLDER, (part,), generator=generator).tolist()
        else:
            cells = int(process([part])["image_grid_thw"].prod()) // 4
            prompt += [START, *[PLACEHOLDER] * cells, END]
    return prompt


def generate(server: Server, parts: list[int | Image], sampling: dict, **body) -> dict:
    urls = [data_url(part) for part in parts if not isinstance(part, int)]
    return server.post(
        "/generate",
        input_ids=expand(parts),
        image_data=urls,
        sampling_params={"ignore_eos": True} | sampling,
        return_logprob=True,
        **body,
    )


def roll_out_with_images(folder: Path, scratch: Path, *flags) -> list[Rollout]:
    """Samples prompts with no image, one and several at once. Chunks end inside the images."""
    prompts = [
        [20],
        [5, picture(300, 330), 4],
        [picture(70, 98, 1), 3, picture(150, 90, 2), picture(10, 60, 3), 9],
    ]
    store = scratch / "traces"
    with (
        serve(folder, *SMALL_ENGINE, *replay_flags(store), *flags) as server,
        ThreadPoolExecutor() as pool,
    ):
        return list(pool.map(lambda parts: _roll_out(server, store, parts), prompts))


def _roll_out(server: Server, store: Path, parts: list[int | Image]) -> Rollout:
    # A drawn marker goes to the image experts too. transformers cannot take a drawn placeholder.
    biases = {PLACEHOLDER: -1000, VIDEO_END: 4}
    sampling = {"max_new_tokens": 40, "sampling_seed": len(parts), "logit_bias": biases}
    name = f"rollout-{len(parts)}"
    reply = generate(server, parts, sampling, logprob_start_len=0, top_logprobs_num=128, user=name)
    tops = reply["meta_info"]["input_top_logprobs"][1:] + reply["meta_info"]["output_top_logprobs"]
    scores = [{token: logprob for logprob, token, _ in row} for row in tops]
    routes = torch.tensor(read_trace(store, name))
    rollout = make_rollout(expand(parts), reply["output_ids"], scores, routes)
    tokens = rollout.tokens[None, :-1]
    inputs = process([part for part in parts if not isinstance(part, int)]) | {
        "mm_token_type_ids": (tokens == PLACEHOLDER).int(),
        "moe_mm_token_type_ids": torch.isin(tokens, torch.tensor(IMAGE_TOKENS)).int(),
    }
    return replace(rollout, inputs=inputs)
