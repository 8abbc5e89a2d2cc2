"""An agent made of the official SDK and a stock driver, with nothing configured."""

import json
import os

import openai
import psycopg

client = openai.OpenAI()
model = os.environ["MODEL"]

with psycopg.connect() as db:
    (task,) = db.execute("SELECT content ->> 'text' FROM inbox").fetchone()

chat = [{"role": "user", "content": task}]
events = client.responses.create(model=model, input=task, stream=True)
chunks = client.chat.completions.create(model=model, messages=chat, stream=True)
seen = {
    "responses_stream": "".join(e.delta for e in events if e.type == "response.output_text.delta"),
    "chat_stream": "".join(c.choices[0].delta.content or "" for c in chunks if c.choices),
    "responses": client.responses.create(model=model, input=task).output_text,
    "chat": client.chat.completions.create(model=model, messages=chat).choices[0].message.content,
}
try:
    client.responses.create(model="another", input=task)
except openai.APIStatusError as error:
    seen["another_model"] = error.status_code

with psycopg.connect() as db:
    db.execute("SELECT submit(%s::jsonb)", [json.dumps(seen)])
