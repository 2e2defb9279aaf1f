"""The scripts that are compared, and the two recipes that a person would apply to each by hand.

Documented: bf16 autocast and a fused optimizer. Expert: also built-in attention and LayerNorm, channels_last, and
torch.compile(mode="reduce-overhead") over model and loss. Both get the script's best arguments.

A script that has its own autocast, or a framework, gets the same through its flags and options. Its expert recipe is
the stock one: bf16 autocast, a fused optimizer and torch.compile(mode="reduce-overhead"). Under the Trainer, the
documented recipe has Liger's kernels in place of compiling.
"""

import re
import shutil
import textwrap
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
AUTOCAST = 'torch.autocast("cuda" if torch.cuda.is_available() else "cpu", torch.bfloat16)'

Edit = tuple[str, str, str]  # file, regular expression, replacement


@dataclass(frozen=True)
class Workload:
    script: str
    forward: tuple[str, str] | None = None  # how the first and the last line of forward pass and loss begin
    inputs: str = ""
    arguments: tuple[str, ...] = ()
    best_arguments: tuple[str, ...] = ()
    documented_arguments: tuple[str, ...] = ()
    expert_arguments: tuple[str, ...] = ()
    documented_edits: tuple[Edit, ...] = ()
    expert_edits: tuple[Edit, ...] = ()
    warm_up: int = 15
    timed: int = 60


BERT_BUILT_INS = (
    (
        "bert_model.py",
        r"mean = x\.mean.*?self\.beta\n",
        "return F.layer_norm(x, x.shape[-1:], self.gamma, self.beta, self.eps)\n",
    ),
    (
        "bert_model.py",
        r"scores = torch\.matmul.*?probs, value\)",
        "context = F.scaled_dot_product_attention(query, key, value, mask, self.dropout.p * self.training)",
    ),
)
GPT_BUILT_INS = (
    (
        "gpt2_model.py",
        r"att = q @.*?\(att @ v\)",
        "y = F.scaled_dot_product_attention(q, k, v, None, self.attn_dropout.p * self.training, is_causal=True)",
    ),
)
PINNED = (
    ("resnet.py", r"num_workers=args\.workers", "num_workers=args.workers, pin_memory=True"),
    ("resnet.py", r"(images|labels)\.to\(device\)", r"\1.to(device, non_blocking=True)"),
    ("resnet.py", r"    random\.seed\(", "    torch.backends.cudnn.benchmark = True\n    random.seed("),
)
CHANNELS_LAST = (
    ("resnet.py", r"classes\)\.to\(device\)", "classes).to(device, memory_format=torch.channels_last)"),
    ("resnet.py", r"model\(images\)", "model(images.contiguous(memory_format=torch.channels_last))"),
)
# With this optimisation, torch 2.11 generates wrong code for a size such as `length - 1`.
MENDED_INDUCTOR = (
    (
        "translation.py",
        r"\nPAD, ",
        "\nimport torch._inductor.config\n\ntorch._inductor.config.triton.mix_order_reduction = False\nPAD, ",
    ),
)
REDUCE_OVERHEAD = 'compile(mode="reduce-overhead")'
# Otherwise each of some 300 lengths would be recorded as a graph of its own.
PADDED_AND_COMPILED = (
    (
        "lora_trainer.py",
        r'    return \{"input_ids": input_ids, ',
        "    extra = (0, -input_ids.size(1) % 64)\n"
        "    input_ids = torch.nn.functional.pad(input_ids, extra, value=PAD)\n"
        "    labels = torch.nn.functional.pad(labels, extra, value=IGNORE_INDEX)\n\\g<0>",
    ),
    ("lora_trainer.py", r"bf16=bf16,", 'bf16=bf16, torch_compile=True, torch_compile_mode="reduce-overhead",'),
    ("lora_trainer.py", r"use_liger_kernel=torch\.cuda\.is_available\(\), ", ""),
)
# The Trainer's best options short of torch.compile. Liger's kernels need a GPU, and the package liger-kernel.
WITH_LIGER = (
    (
        "lora_trainer.py",
        r"logging_steps=10,",
        'logging_steps=10, use_liger_kernel=torch.cuda.is_available(), optim="adamw_torch_fused",\n'
        '        logging_nan_inf_filter=False, accelerator_config={"non_blocking": True},',
    ),
)
# Lightning refuses to clip for an optimizer that could unscale its gradients itself, although bf16 has no scale.
FUSED_UNDER_LIGHTNING = (
    (
        "vit_lightning.py",
        r"weight_decay=0\.05\)",
        "weight_decay=0.05, fused=True)\n        optimizer._step_supports_amp_scaling = False",
    ),
    ("vit_lightning.py", r"num_workers=self\.workers", "num_workers=self.workers, pin_memory=True"),
)
FUSED_UNDER_ACCELERATE = (
    ("diffusion_accelerate.py", r"weight_decay=1e-6", "weight_decay=1e-6, fused=True"),
    ("diffusion_accelerate.py", r"drop_last=True", "drop_last=True, pin_memory=True"),
    ("diffusion_accelerate.py", r"    set_seed\(", "    torch.backends.cudnn.benchmark = True\n    set_seed("),
)
COMPILED_UNDER_ACCELERATE = (
    (
        "diffusion_accelerate.py",
        r"    running_loss, batches, started = 0\.0, 0, time\.time\(\)\n    for",
        f"    model.{REDUCE_OVERHEAD}\n\\g<0>",
    ),
    (
        "diffusion_accelerate.py",
        r"model\.to\(accelerator\.device\)",
        "model.to(accelerator.device, memory_format=torch.channels_last)",
    ),
)
COMPILED_NETWORKS = (
    (
        "actor_critic.py",
        r"    for step in (.*?\n)",
        f"    for network in (actor, critic, target):\n        network.{REDUCE_OVERHEAD}\n"
        "    for step in \\1        torch.compiler.cudagraph_mark_step_begin()\n",
    ),
)
PAIR = "input_ids, segment_ids, input_mask, labels"
GPT_FORWARD = "logits = model(x)", "loss = F.cross"

WORKLOADS = {
    "bert_mrpc": Workload("bert_mrpc.py", ("logits = model(", "loss = F.cross"), PAIR, expert_edits=BERT_BUILT_INS),
    "gpt2": Workload("gpt2.py", GPT_FORWARD, "x, y", expert_edits=GPT_BUILT_INS, timed=40),
    "bert_squad": Workload(
        "bert_squad.py",
        ("loss = model(", "loss = loss /"),
        "batch",
        best_arguments=("--gradient_accumulation_steps", "1"),
        expert_edits=BERT_BUILT_INS,
        warm_up=10,
        timed=10,
    ),
    # Its batches have some fifty lengths, and each is planned or captured when it is first seen.
    "translation": Workload(
        "translation.py",
        ("logits = model(", "loss = criterion"),
        "source, target",
        expert_edits=MENDED_INDUCTOR,
        warm_up=200,
        timed=40,
    ),
    "resnet": Workload(
        "resnet.py",
        ("loss = F.cross", "loss = F.cross"),
        "images, labels",
        best_arguments=("--workers", "12"),
        documented_edits=PINNED,
        expert_edits=CHANNELS_LAST,
        warm_up=50,
        timed=96,
    ),
    "hf_bert": Workload("hf_bert.py", ("loss = model(", "loss = model("), PAIR),
    "wide_gpt": Workload(
        "gpt2.py",
        GPT_FORWARD,
        "x, y",
        ("--layers", "6", "--width", "2048", "--context", "128"),
        expert_edits=GPT_BUILT_INS,
    ),
    "llama": Workload(
        "llama.py",
        best_arguments=("--batch-size", "16", "--grad-accum", "1"),
        expert_arguments=("--compile", "--compile-mode", "reduce-overhead"),
        timed=40,
    ),
    "lora_trainer": Workload(
        "lora_trainer.py",
        best_arguments=("--batch-size", "8", "--gradient-accumulation-steps", "1"),
        documented_edits=WITH_LIGER,
        expert_edits=PADDED_AND_COMPILED,
        warm_up=100,
        timed=40,
    ),
    "vit_lightning": Workload(
        "vit_lightning.py",
        best_arguments=("--workers", "12"),
        documented_arguments=("--precision", "bf16-mixed"),
        documented_edits=FUSED_UNDER_LIGHTNING,
        expert_edits=(("vit_lightning.py", r"    trainer\.fit\(", f"    model.model.{REDUCE_OVERHEAD}\n\\g<0>"),),
        warm_up=50,
        timed=96,
    ),
    "diffusion_accelerate": Workload(
        "diffusion_accelerate.py",
        documented_arguments=("--mixed-precision", "bf16"),
        documented_edits=FUSED_UNDER_ACCELERATE,
        expert_edits=COMPILED_UNDER_ACCELERATE,
    ),
    # These two stay in fp32, since casts only add launches to a step whose GPU is mostly idle.
    "actor_critic": Workload(
        "actor_critic.py",
        documented_edits=(("actor_critic.py", r"lr=args\.lr\)", "lr=args.lr, fused=True)"),),
        expert_edits=COMPILED_NETWORKS,
        warm_up=40,
    ),
    # torch.compile has no second derivatives.
    "burgers_pinn": Workload(
        "burgers_pinn.py",
        documented_edits=(("burgers_pinn.py", r"lr=args\.lr\)", "lr=args.lr, fused=True)"),),
        warm_up=40,
    ),
}


def copy_scripts(folder: Path) -> Path:
    for origin in (HERE.parent / "samples", HERE / "scripts"):
        shutil.copytree(origin, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    return folder


def apply_by_hand(workload: Workload, folder: Path, *, expert: bool) -> None:
    fused = workload.script, r"(optimizer = torch\.optim\.[^\n]*)\)\n", r"\1, fused=True)\n"
    documented = (fused, *workload.documented_edits) if workload.forward else workload.documented_edits
    for name, pattern, replacement in (*documented, *(workload.expert_edits if expert else ())):
        text, count = re.subn(pattern, replacement, (folder / name).read_text(), flags=re.DOTALL)
        if not count:
            raise LookupError(f"{name} no longer has {pattern}")
        (folder / name).write_text(text)
    if workload.forward:
        _wrap_forward(workload, workload.forward, folder, expert=expert)


def _wrap_forward(workload: Workload, forward: tuple[str, str], folder: Path, *, expert: bool) -> None:
    lines = (folder / workload.script).read_text().splitlines(keepends=True)
    first, last = (
        max(number for number, line in enumerate(lines) if line.lstrip().startswith(start)) for start in forward
    )
    indent = lines[first].removesuffix(lines[first].lstrip())
    block = f"with {AUTOCAST}:\n" + textwrap.indent(textwrap.dedent("".join(lines[first : last + 1])), "    ")
    lines[first : last + 1] = [textwrap.indent(block, indent)]
    if expert:
        lines[first] = f"{indent}loss = compute_loss({workload.inputs})\n"
        body = textwrap.indent(f"{block}return loss\n", "    ")
        function = f'@torch.compile(mode="reduce-overhead")\ndef compute_loss({workload.inputs}):\n{body}'
        place = next(number for number, line in enumerate(lines) if line.lstrip().startswith("optimizer = "))
        lines.insert(place, textwrap.indent(function, lines[place].removesuffix(lines[place].lstrip())))
    (folder / workload.script).write_text("".join(lines))
