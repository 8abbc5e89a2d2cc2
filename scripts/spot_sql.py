"""Runs pgspot on the install scripts, after rewording what pgspot cannot parse or infer."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pglast
from pgspot.formatters import format_function  # type: ignore[import-untyped]

# They commit, run a caller's query on the caller's path, or run in every update of a table, so they have no
# search_path of their own.
# pgspot still checks that they qualify every name.
UNPINNED = {
    "agents.alter_agent_trigger",
    "agents.commit_now",
    "agents.create_agent_trigger",
    "agents.drop_agent_trigger",
    "agents.embed",
    "agents.end_external_run",
    "agents.estimate_trigger",
    "agents.has_columns",
    "agents.run_agent",
    "agents.sample_trigger",
    "agents.sql_tool_run",
    "agents.start_external_run",
    "agents.wait_for",
}
DEFINER = re.compile(r"^(?!--).*SECURITY DEFINER", re.MULTILINE)


def as_plain_statements(function: str) -> str:
    """A SQL-standard body is bound when it is created, just as a statement in its place would be."""
    opening = re.search(r"\bBEGIN ATOMIC\b|\bRETURN\b", function)
    if opening is None or DEFINER.search(function):
        sys.exit(f"Write this with a quoted body, so that pgspot can check it:\n{function}")
    body = function[opening.end() :]
    body = f"SELECT {body}" if opening[0] == "RETURN" else body.rstrip().removesuffix("END")
    return "\n" * function.count("\n", 0, opening.end()) + body


def without_field_targets(statement: str) -> str:
    """Without a catalogue, the parser does not know a row variable's fields, and will not assign to them."""
    targets = r"\b_\w+\.\w+(?=\s*:=)|\bINTO\s+_[\w.]+(?:,\s*_[\w.]+)*"
    return re.sub(targets, lambda target: re.sub(r"\.\w+", "", target[0]), statement)


def with_inherited_path(function: str) -> str:
    """A private function runs under its caller's path. The catalogue tests check that no role may call it."""
    header, quote, body = function.partition(" AS $$")
    if quote and "SET search_path" not in header and not DEFINER.search(header):
        return f"{header} SET search_path = agents_private, pg_temp{quote}{body}"
    return function


def spot(folder: str, install: str) -> int:
    script = subprocess.check_output(["scripts/assemble-sql", folder, install], text=True)
    if install == "plain":
        # pgspot would take the script for a string.
        script = script.split("$pg_agents_script$")[1]
    command = [str(Path(sys.executable).with_name("pgspot"))]
    # From the end, so that the places of the others hold.
    for place in reversed(pglast.split(script, only_slices=True)):
        text = script[place]
        node = pglast.parse_sql(text)[0].stmt
        is_function = isinstance(node, pglast.ast.CreateFunctionStmt)
        if is_function and ".".join(part.sval for part in node.funcname) in UNPINNED:
            command += ["--proc-without-search-path", format_function(node)]
        if is_function and len(node.funcname) == 1 and folder == "sql":
            text = with_inherited_path(text)
        text = as_plain_statements(text) if is_function and node.sql_body else without_field_targets(text)
        script = script[: place.start] + text + script[place.stop :]

    with tempfile.NamedTemporaryFile("w", suffix=".sql") as file:
        file.write(script)
        file.flush()
        return subprocess.run([*command, file.name]).returncode


if __name__ == "__main__":
    installs = [(folder, install) for folder in ("sql", "review/sql") for install in ("extension", "plain")]
    sys.exit(max(spot(folder, install) for folder, install in installs))
