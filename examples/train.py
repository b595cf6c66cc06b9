"""Train a Hugging Face causal language model under a plan. docs/training-guide.md explains each step.

torchrun --nproc-per-node 4 examples/train.py config.json plan.json
"""

import argparse
import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoConfig, AutoModelForCausalLM

from planner.torch import parallelize


def build_model(config_path):
    """Use `AutoModelForCausalLM.from_pretrained` here to start from trained weights."""
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(config_path))


def build_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-3)


def batch_for(step, shape, vocabulary):
    """Stands in for a data loader: rows that count up. Every rank makes the same whole batch."""
    starts = torch.randint(vocabulary, (shape[0], 1), generator=torch.Generator().manual_seed(step))
    return (starts + torch.arange(shape[1])) % vocabulary


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("config", type=Path)
    parser.add_argument("plan", type=Path)
    parser.add_argument("--steps", type=int, default=3, help="train until this step")
    parser.add_argument("--checkpoint", type=Path, help="resume from this folder if it exists, and save to it")
    arguments = parser.parse_args()

    plan = json.loads(arguments.plan.read_text())
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    mesh = init_device_mesh(device, tuple(plan["mesh"]["shape"]))

    model = build_model(arguments.config)
    vocabulary, shape = model.config.vocab_size, (plan["dims"]["batch"], plan["dims"]["sequence"])
    model = parallelize(model, plan, mesh)
    optimizer = build_optimizer(model)

    def training_state(step):
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "step": step}

    done = 0
    if arguments.checkpoint and arguments.checkpoint.exists():
        state = training_state(done)
        dcp.load(state, checkpoint_id=arguments.checkpoint)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        done = state["step"]

    for step in range(done + 1, arguments.steps + 1):
        loss = model(input_ids=batch_for(step, shape, vocabulary))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step} loss {loss.item():.6f}", flush=True)

    if arguments.checkpoint:
        dcp.save(training_state(max(done, arguments.steps)), checkpoint_id=arguments.checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
