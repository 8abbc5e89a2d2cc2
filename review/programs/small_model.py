"""A critic and a grader as whole programs, for a model that is too small to use tools.

Each question is short, and the server holds its answer to a schema. The one argument is the job.
"""

import json
import os
import subprocess
import sys
import urllib.request
from pathlib import Path
from typing import Any

WINDOW = 40
CREDITS = {"same": 1, "related": 0.5, "different": 0}


def agentctl(*arguments: str) -> str:
    return subprocess.run(["agentctl", *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


def call(tool: str, *arguments: str) -> Any:
    """psql quotes each argument, so a model's text stays text."""
    variables = [f"--set=a{n}={argument}" for n, argument in enumerate(arguments)]
    done = subprocess.run(
        ["psql", "-XAt", "--set=ON_ERROR_STOP=1", *variables],
        input=f"SELECT review.{tool}",
        check=True,
        stdout=subprocess.PIPE,
        text=True,
    )
    return json.loads(done.stdout)


def ask(question: str, **fields: Any) -> Any:
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    body = {
        "model": os.environ["MODEL"],
        "messages": [{"role": "user", "content": question}],
        "temperature": 0,
        "max_tokens": 400,
        "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}},
    }
    headers = {"authorization": f"Bearer {os.environ['OPENAI_API_KEY']}", "content-type": "application/json"}
    url = f"{os.environ['OPENAI_BASE_URL']}/chat/completions"
    with urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)) as response:
        return json.loads(json.load(response)["choices"][0]["message"]["content"], strict=False)


def criticise() -> None:
    example = json.loads(agentctl("task"))["content"]["input"]
    top = Path(example["path"])
    everything = sorted(str(path.relative_to(top)) for path in top.rglob("*") if path.is_file())
    issues = []
    for file in example.get("files", everything):
        lines = (top / file).read_bytes().removesuffix(b"\n").decode(errors="replace").split("\n")
        for start in range(0, len(lines), WINDOW):
            window = lines[start : start + WINDOW]
            question = "\n".join([*window, "", "Describe the worst bug in this code, in one sentence."])
            bug = ask(question, bug={"type": "string", "maxLength": 200})["bug"]
            if bug.strip():
                issues.append({"rationale": bug, "files": {file: [[start + 1, start + len(window)]]}})
    agentctl("submit", json.dumps({"issues": issues}))


def grade() -> None:
    while issues := call("list_pending()")["issues"]:
        names = issues[0]["issue_id"], issues[0]["critique_id"]
        issue = call("show_issue(:'a0', :'a1')", *names)
        for pair in issue["pending"]:
            known = call("show_gt(:'a0')", pair["gt_id"])
            question = f"Bug A: {known['rationale']}\nBug B: {issue['rationale']}\n"
            question += "Are they the same, related or different?"
            verdict = ask(question, answer={"enum": list(CREDITS)})["answer"]
            credit = min(CREDITS[verdict], pair["credit_left"])
            edge = pair | {"credit": credit, "rationale": verdict}
            insert = "insert_edges(:'a0', ARRAY[json_populate_record(NULL::review.edge, :'a2')], :'a1')"
            call(insert, *names, json.dumps(edge))


if __name__ == "__main__":
    {"critic": criticise, "grader": grade}[sys.argv[1]]()
