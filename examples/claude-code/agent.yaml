definitions:
  claude-code:
    description: Claude Code, which works on the repository in its resources
    image: pg-agents/claude-code
    loop: image
    model: claude-sonnet-5-5
    tools: [run_subagent, spawn_subagent, await_many]
    budget_usd: 5
    timeout_seconds: 14400
    # A run whose worker died has saved nothing, so the next one starts from the same files.
    max_attempts: 3
    memory_mb: 2048
    cpus: 2
