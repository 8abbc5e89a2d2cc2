"""Spends the budget, then prints how often each SDK sent a refused call, and whether it was told why."""

import os

import anthropic
import openai

model = os.environ["MODEL"]
messages = [{"role": "user", "content": "Go on. " * 1000}]
sent = []
hooks = {"request": [sent.append]}
openai_client = openai.OpenAI(http_client=openai.DefaultHttpxClient(event_hooks=hooks))
anthropic_client = anthropic.Anthropic(http_client=anthropic.DefaultHttpxClient(event_hooks=hooks))

openai_client.responses.create(model=model, input="Spend it all")
for call in (
    lambda: openai_client.responses.create(model=model, input=messages),
    lambda: openai_client.chat.completions.create(model=model, messages=messages, stream=True),
    lambda: anthropic_client.messages.create(model=model, messages=messages, max_tokens=100),
):
    sent.clear()
    try:
        call()
    except (openai.RateLimitError, anthropic.RateLimitError) as error:
        print(len(sent), "budget_exceeded" in str(error.body))
