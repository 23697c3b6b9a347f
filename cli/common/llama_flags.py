"""What to say to someone who gives a flag of llama.cpp's."""

from collections.abc import Collection

_OURS = {
    "--context": ("-c", "--ctx-size"),
    "--kv-type": ("-ctk", "-ctv", "--cache-type-k", "--cache-type-v"),
    "--parallel": ("-np",),
    "--layout": ("-sm", "--split-mode"),
    "--draft-model": ("-md", "--model-draft"),
    "--alias": ("-a",),
    "--chat-template": ("--chat-template-file",),
    "--prompt": ("-p",),
    "--prompt-file": ("-f", "--file"),
    "--system": ("-sys", "--system-prompt"),
    "--max-tokens": ("-n", "--n-predict"),
    "--temperature": ("--temp",),
    "--repetition-penalty": ("--repeat-penalty",),
    "--seed": ("-s",),
}
_OTHER_ADVICE = {
    "Name the model with no flag before it.": ("-m",),
    "Name the model as hf:ORG/NAME:QUANT, with no flag before it.": ("-hf", "--hf-repo"),
    "Set STRATA_CPU_THREADS, or leave it out.": ("-t", "--threads"),
    "Leave it out, or give --layer-split the layers at which later cards start.": ("-ts", "--tensor-split"),
    "Leave it out, since that is chosen for you.": (
        *("-ngl", "--n-gpu-layers", "--gpu-layers", "-ot", "--override-tensor"),
        *("-cmoe", "--cpu-moe", "-ncmoe", "--n-cpu-moe"),
        *("-b", "--batch-size", "-ub", "--ubatch-size", "-fa", "--flash-attn"),
        *("--jinja", "--no-mmap", "--mlock"),
    ),
}


def advice_on(flag: str, own: Collection[str]) -> str | None:
    """For a command with the flags `own`, which this is not among."""
    advice = {f"Here it is {ours}.": theirs for ours, theirs in _OURS.items() if ours in own} | _OTHER_ADVICE
    return next((said for said, flags in advice.items() if flag in flags), None)
