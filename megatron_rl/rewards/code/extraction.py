"""Finds the code in a response."""

import re
import textwrap

PYTHON = ("", "python", "python3", "py", "py3")
_FENCE = re.compile(r"^(?P<before>.*?)(?P<fence>`{3,}|~{3,})[ \t]*(?P<language>[\w+#-]*)(?P<after>[^`]*)$")


def last_code_block(text: str) -> str | None:
    """The last fenced block that is Python, or that names no language if none is. One that never closes counts too."""
    blocks: list[tuple[str, list[str]]] = []
    fence = ""
    indent = ""
    for line in text.replace("\r\n", "\n").split("\n"):
        if not fence:
            opening = _FENCE.match(line[:1000])
            # Words may follow only backticks that begin their line, or prose and tracebacks would open blocks.
            if opening and not (opening["after"].strip() and (opening["before"].strip() or "~" in opening["fence"])):
                fence = opening["fence"]
                indent = "" if opening["before"].strip() else opening["before"]  # as in a list's item
                blocks.append((opening["language"].lower(), []))
        elif line.strip().startswith(fence) and not line.strip().lstrip(fence[0])[:1].strip():
            fence = ""
        elif line.rstrip().endswith(fence) and fence not in line.rstrip()[: -len(fence)] and "#" not in line:
            blocks[-1][1].append(line.rstrip()[: -len(fence)].removeprefix(indent))
            fence = ""
        else:
            blocks[-1][1].append(line.removeprefix(indent))
    candidates = [(language, lines) for language, lines in blocks if language in PYTHON and "".join(lines).strip()]
    # An unnamed block after the code mostly shows its output.
    chosen = [lines for language, lines in candidates if language] or [lines for _, lines in candidates]
    return "\n".join(chosen[-1]) + "\n" if chosen else None


def opens_a_block(prompt: str) -> bool:
    return re.search(r"(?:^|\n)```(?:python3?|py)[ \t]*\n?\Z", prompt[-40:]) is not None


def as_program(code: str, opening: str, function: str) -> str:
    """`opening` is code from the prompt that ends inside `function`. A response gives its body, or defines it anew."""
    if opening and not re.search(rf"^\s*def {re.escape(function)}\(", code, re.MULTILINE):
        is_indented = code.lstrip("\n")[:1].isspace()
        return f"{opening.rstrip()}\n{code if is_indented else textwrap.indent(code, '    ')}"
    # Such an import has to come first in a file.
    program = textwrap.dedent(code)
    futures = re.findall(r"^from __future__ import [\w, ]+\n", program, re.MULTILINE) if opening else []
    for line in futures:
        program = program.replace(line, "")
    return "".join([*futures, opening, "\n" if opening else "", program])
