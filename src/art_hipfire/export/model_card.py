"""The README of an exported model. It may be published, so it holds no local path and no conversation."""

import shlex
from pathlib import Path

from huggingface_hub import ModelCardData

from art_hipfire.models.formats.peft_files import PeftAdapter
from art_hipfire.models.formats.source import model_file
from art_hipfire.runs.folder import Run

_TRANSFORMERS_USAGE = """\
```python
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

folder = "."  # this folder, or its name on the Hub
tokenizer = AutoTokenizer.from_pretrained(folder)
model = AutoModelForCausalLM.from_pretrained(folder)
model.generation_config = GenerationConfig.from_pretrained(folder)

messages = [{"role": "user", "content": "Hello!"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
output = model.generate(**inputs, max_new_tokens=256)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :]))
```

Use this folder's tokenizer and chat template, which give the prompts that the model was trained on.
Pass `apply_chat_template` the same system message, `tools=` and template arguments as in training.
"""
_LOCAL_BASE_NOTE = """\
The base model was a local folder. On another machine, or if that folder has moved, set
`base_model_name_or_path` in `adapter_config.json` to where the base is.

"""
_MODEL_FILE_USAGE = """\
The base is a hipfire model file, which transformers cannot load. Serve it with the adapter, and ask for the
model `tuned`:

```sh
art-hipfire serve {base} --adapter tuned=.
```

Send the same system message, tools and template arguments as in training.
"""
_CONSTRAINT_NOTE = """\
If training constrained the output, as `tool_choice="required"` does, constrain it in the same way.
"""


def model_card(
    run: Run, step: int, adapter: PeftAdapter, base_model: str, revision: str | None, *, merged: bool
) -> str:
    """The text of the export's README.md. `base_model` is a Hub name or an absolute path."""
    on_hub = not Path(base_model).is_absolute()
    base = base_model if on_hub else Path(base_model).name
    metadata = ModelCardData(
        base_model=base if on_hub else None,
        library_name="transformers" if merged else "peft",
        pipeline_tag="text-generation",
        tags=["art-hipfire"] if merged else ["art-hipfire", "lora"],
    )
    summary = f"`{base}` with a LoRA adapter merged in" if merged else f"A LoRA adapter for `{base}`"
    modules = sorted(adapter.kinds)
    facts = {
        "Base revision": revision,
        "Step": str(step),
        "LoRA rank and alpha": f"{adapter.rank}, {adapter.alpha:g}",
        "Adapted modules": ", ".join(modules),
        "Trained with": ", ".join(f"`{option}`" for option in quantization_options(run, step)),
    }
    facts |= {f"`{name}`": f"{value:.4g}" for name, value in _validation(run, step).items()}
    rows = "".join(f"| {name} | {value} |\n" for name, value in facts.items() if value)
    return (
        f"---\n{metadata.to_yaml()}\n---\n\n"
        f"# {run.description()['name']}\n\n"
        f"{summary}, trained with art-hipfire. The base model's licence applies.\n\n"
        f"| | |\n|---|---|\n{rows}\n"
        f"## Use\n\n{_usage(base_model, merged=merged)}{_CONSTRAINT_NOTE}"
    )


def quantization_options(run: Run, step: int) -> list[str]:
    """The options, such as "--kv q8", under which the step was trained and which an export does not carry."""
    software = run.state(step)["software"]
    return [
        f"--{name} {software[name]}" for name in ("weights", "kv") if software.get(name, "auto") != "auto"
    ]


def _usage(base_model: str, *, merged: bool) -> str:
    if model_file(base_model):
        return _MODEL_FILE_USAGE.format(base=shlex.quote(Path(base_model).name))
    if Path(base_model).is_absolute() and not merged:
        return _LOCAL_BASE_NOTE + _TRANSFORMERS_USAGE
    return _TRANSFORMERS_USAGE


def _validation(run: Run, step: int) -> dict[str, float]:
    """The last value of each validation metric that was logged at the step."""
    metrics = {}
    for row in run.history(damaged=[]):
        if row["step"] == step:
            metrics |= {name: value for name, value in row.items() if name.startswith("val/")}
    return {name: value for name, value in sorted(metrics.items()) if isinstance(value, int | float)}
