"""GRPO on the embedded model: roll out, reward, replay the routes, step, push the weights.

In a clone, after `scripts/build waybill` and `pip install '.[torch]' matplotlib`:

    python examples/grpo.py --program build/release/bin/waybill --quantization w4afp8
"""

import argparse
import json
import random
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
import waybill
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = Path(__file__).resolve().parents[1] / "models" / "sums"
PAIRS = [divmod(number, 100) for number in range(10_000) if number % 13]
HELD_OUT = [divmod(number, 100) for number in range(0, 10_000, 13)]
GROUPS, GROUP_SIZE = 24, 12
LEARNING_RATE = 6e-5
MAX_RATIO = 2.0  # Truncates the importance weight of a token that the server found far less likely.


def train(client: waybill.Client, steps: int) -> list[dict[str, float]]:
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    # As in mixed precision, the optimizer has exact weights, and the model their bf16 roundings.
    # The routers' selection biases get no gradient.
    parameters = [value for name, value in model.named_parameters() if "bias" not in name]
    masters = [parameter.detach().clone() for parameter in parameters]
    optimizer = torch.optim.Adam(masters, LEARNING_RATE, fused=True)
    routing = waybill.routing_shape(model)

    def roll_out(pairs: list[tuple[int, int]], n: int) -> tuple[list[waybill.Rollout], Tensor]:
        """Also the rewards, as [pairs, n]: 1 if a reply's last number is the sum."""
        chats = [[{"role": "user", "content": f"What is {a} + {b}?"}] for a, b in pairs]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        rollouts = client.generate(prompts, n=n, routing=routing, max_new_tokens=24)
        answers = [re.findall(r"[0-9]+", rollout.text)[-1:] for rollout in rollouts]
        right = [answer == [str(sum(pairs[i // n]))] for i, answer in enumerate(answers)]
        return rollouts, torch.tensor(right).float().view(-1, n)

    print(json.dumps({"held-out reward": float(roll_out(HELD_OUT, 1)[1].mean())}))
    history = []
    for step in range(steps):
        rollouts, rewards = roll_out(random.sample(PAIRS, GROUPS), GROUP_SIZE)
        advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-6)
        lengths = torch.tensor([len(rollout.output) for rollout in rollouts])
        served = torch.tensor([logprob for rollout in rollouts for logprob in rollout.logprobs])

        with torch.no_grad():  # Only to show what replay is worth.
            free_logprobs, mismatch = score(model, rollouts, replay=False)
        logprobs, _ = score(model, rollouts, replay=True)
        weights = (logprobs.detach() - served).exp().clamp(max=MAX_RATIO)
        loss = -(advantages.flatten().repeat_interleave(lengths) * weights * logprobs).mean()
        for master, gradient in zip(masters, torch.autograd.grad(loss, parameters), strict=True):
            master.grad = gradient
        optimizer.step()
        for master, parameter in zip(masters, parameters, strict=True):
            parameter.data.copy_(master.bfloat16())
        client.update_weights(model.state_dict())

        record = {
            "reward": float(rewards.mean()),
            "KL with replay": kl(logprobs.detach(), served),
            "KL without replay": kl(free_logprobs, served),
            "route mismatch without replay": mismatch,
        }
        print(json.dumps({"step": step} | record), flush=True)
        history.append(record)
    print(json.dumps({"held-out reward": float(roll_out(HELD_OUT, 1)[1].mean())}))
    return history


def score(model: Any, rollouts: list[waybill.Rollout], *, replay: bool) -> tuple[Tensor, float]:
    """The trainer's log-probabilities of all output tokens, in one row.

    Also the share of (token, layer) pairs where its routers prefer other experts than the server's.
    """
    # Most replies of a group are alike, and equal tokens have equal traces, so each runs once.
    keys = [tuple(rollout.prompt + rollout.output) for rollout in rollouts]
    traces: dict[Any, Any] = {key: one.trace for key, one in zip(keys, rollouts, strict=True)}
    rows = [list(traces).index(key) for key in keys]

    tokens = pad_sequence([torch.tensor(key) for key in traces], batch_first=True)
    positions = torch.arange(tokens.shape[1])
    mask = positions < torch.tensor([[len(key)] for key in traces])
    with waybill.replay(model, list(traces.values()), mask, force=replay) as routes:
        logits = model(tokens, use_cache=False).logits[:, :-1]
    logprobs = logits.log_softmax(-1).gather(-1, tokens[:, 1:, None])[rows, :, 0]
    is_output = mask[rows] & (positions >= torch.tensor([[len(one.prompt)] for one in rollouts]))

    theirs, ours = np.concatenate(list(traces.values())), np.concatenate(routes.own_routes())
    return logprobs[is_output[:, 1:]], float((np.sort(theirs) != np.sort(ours)).any(-1).mean())


def kl(trained: Tensor, served: Tensor) -> float:
    """KL(server ‖ trainer) for each token, by the estimator r - 1 - log r."""
    log_ratio = (trained - served).double()
    return float((log_ratio.expm1() - log_ratio).mean())


def plot(history: list[dict[str, float]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    reward, divergence = figure.subplots(1, 2)
    reward.plot([record["reward"] for record in history])
    reward.set(xlabel="step", title="Share of right answers")
    for name in "KL with replay", "KL without replay":
        divergence.semilogy([record[name] for record in history], label=name)
    divergence.set(xlabel="step", title="Train/rollout KL, nats a token")
    divergence.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description="Teaches the embedded model to add better.")
    parser.add_argument("--program", help="the server, if not the installed one")
    parser.add_argument("--quantization", default="bf16", help="of the rollouts")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default="grpo.png")
    options = parser.parse_args()
    random.seed(options.seed)
    flags = ["--enable-return-routed-experts", "--quantization", options.quantization]
    with (
        waybill.serve(MODEL, *flags, "--seed", options.seed, program=options.program) as server,
        waybill.Client(server.url) as client,
    ):
        history = train(client, options.steps)
    plot(history, options.plot)


if __name__ == "__main__":
    main()
