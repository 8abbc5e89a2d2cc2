definitions:
  codex:
    description: Codex, which works on the repository in its resources
    image: pg-agents/codex
    loop: image
    model: gpt-6.2-sol
    tools: [run_subagent, spawn_subagent, await_many]
    budget_usd: 5
    timeout_seconds: 14400
    # A run whose worker died has saved nothing, so the next one starts from the same files.
    max_attempts: 3
    memory_mb: 2048
    cpus: 2
