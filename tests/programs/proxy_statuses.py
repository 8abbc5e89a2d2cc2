"""Asks the sandbox's proxy for a page of each address and for a tunnel to it, and prints the statuses."""

import http.client
import os
import sys


def status(method, target):
    proxy = http.client.HTTPConnection(os.environ["HTTP_PROXY"].removeprefix("http://"))
    proxy.request(method, target)
    return proxy.getresponse().status


print(*(f"{status('GET', f'http://{address}/')} {status('CONNECT', address)}" for address in sys.argv[1:]))
