"""Tries each of the addresses in its arguments through the proxy, plainly and by a tunnel."""

import http.client
import json
import os
import sys
import urllib.error
import urllib.request

import openai


def plainly(address):
    request = urllib.request.Request(f"http://{address}/echo", b"baa", {"Host": "elsewhere"})
    try:
        return urllib.request.urlopen(request).read().decode()
    except urllib.error.HTTPError as refusal:
        return f"{refusal.code} {refusal.read().decode()}"


def by_tunnel(address):
    connection = http.client.HTTPConnection(os.environ["HTTPS_PROXY"].removeprefix("http://"))
    connection.set_tunnel(address)
    try:
        connection.request("POST", "/echo", b"baa")
        return connection.getresponse().read().decode()
    except OSError as refusal:
        return str(refusal)


tries = [way(address) for address in sys.argv[1:] for way in (plainly, by_tunnel)]
print(json.dumps([*tries, openai.OpenAI().models.list().data[0].id]))
