"""TRL's GRPOTrainer as its guide to speed sets it up: vLLM in its process, no recomputation, fused AdamW, no KL."""

import json
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from trl.generation import vllm_generation

from tools.bench.grpo import PROMPT, RESPONSE, RESPONSES, coin
from tools.bench.machine import DTYPE, ON_GPU, PRECISION, choose_products, wait


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        wait()
        self.seconds.append(time.perf_counter() - self._start)


def reward(completions: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
    if list(map(len, completion_ids)) != [RESPONSE] * RESPONSES:
        raise SystemExit("TRL did not generate the stated work.")
    return [float(coin(text)) for text in completions]


def main(model: str, prompts: str, result: str, products: str) -> None:
    choose_products(products)
    texts = [json.loads(line)["question"] for line in Path(prompts).read_text().splitlines()]
    texts[0] = texts[0][:100]  # The first step only warms up.
    batch, clock = RESPONSES if ON_GPU else 2, Clock()
    settings = GRPOConfig(
        output_dir=str(Path(result).parent / "trl"),
        model_init_kwargs={"dtype": PRECISION, "attn_implementation": "sdpa"},
        use_cpu=not ON_GPU,
        bf16=ON_GPU,
        use_vllm=True,
        vllm_max_model_length=2 * PROMPT,
        vllm_importance_sampling_correction=False,  # It costs a forward pass, and ours is off too.
        num_generations=RESPONSES,
        max_completion_length=RESPONSE,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=RESPONSES // batch,
        activation_checkpointing=False,
        optim="adamw_torch_fused",
        learning_rate=7.5e-7,
        beta=0.0,
        loss_type="grpo",
        shuffle_dataset=False,
        max_steps=len(texts),
        save_strategy="no",
        report_to="none",
    )
    data = Dataset.from_dict({"prompt": texts})
    # TRL has no setting for this, and its vLLM would generate in bfloat16, which most CPUs only emulate.
    vllm_generation.LLM = partial(vllm_generation.LLM, dtype=PRECISION)
    trainer = GRPOTrainer(model, reward, settings, train_dataset=data, callbacks=[clock])
    assert trainer.vllm_generation.llm.model_config.dtype == DTYPE
    trainer.train()
    Path(result).write_text(json.dumps(clock.seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
