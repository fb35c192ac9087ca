"""A command-line agent that sorts a folder's files into its subfolders. It knows nothing of training.

It needs only the standard library, and finds its model through OPENAI_BASE_URL and OPENAI_API_KEY.
"""

import argparse
import json
import os
import urllib.request
from pathlib import Path

SYSTEM = "You sort notes. Move each one to the folder for its topic."


def move_tool(folders: list[str]) -> dict:
    parameters = {"type": "object", "properties": {"folder": {"enum": folders}}, "required": ["folder"]}
    function = {"name": "move", "description": "Move the note to a folder", "parameters": parameters}
    return {"type": "function", "function": function}


def ask(**fields: object) -> dict:
    """The model's next message, which has one call."""
    body = {"model": "gpt-5-mini", "tool_choice": "required", "parallel_tool_calls": False, **fields}
    headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}", "Content-Type": "application/json"}
    url = f"{os.environ['OPENAI_BASE_URL']}/chat/completions"
    with urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)) as reply:
        return json.load(reply)["choices"][0]["message"]


def main(folder: Path, temperature: float) -> None:
    entries = sorted(folder.iterdir())
    subfolders = [entry.name for entry in entries if entry.is_dir()]
    tools = [move_tool(subfolders)]
    messages = [{"role": "system", "content": SYSTEM}]
    sender = {"role": "user"}
    for note in filter(Path.is_file, entries):
        # The user shows the first note, and the result of each move shows the next.
        messages.append({**sender, "content": f"Next note: {note.read_text(errors='replace')}"})
        messages.append(ask(messages=messages, tools=tools, temperature=temperature))
        (call,) = messages[-1]["tool_calls"]
        sender = {"role": "tool", "tool_call_id": call["id"]}

        choice = json.loads(call["function"]["arguments"])["folder"]
        if choice in subfolders and not (folder / choice / note.name).exists():
            note.rename(folder / choice / note.name)
            print(f"{note.name} -> {choice}")
        else:
            print(f"{note.name} cannot go to {choice}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--temperature", type=float, default=1.0)
    main(**vars(parser.parse_args()))
