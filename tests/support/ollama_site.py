"""The official ollama package, and plain HTTP, pointed at a test's own server."""

import json

import ollama

CHAT, GENERATE = "/api/chat", "/api/generate"


def client_of(site):
    return ollama.Client(site.url, timeout=120, trust_env=False)


def lines_of(response):
    assert response.status_code == 200, response.text
    assert response.headers["content-type"] == "application/x-ndjson; charset=utf-8"
    assert response.text.endswith("\n")
    return [json.loads(line) for line in response.text.split("\n")[:-1]]


def error_of(response, status=400):
    assert response.status_code == status, response.text
    assert response.json().keys() == {"error"}
    return response.json()["error"]
