"""Other host names, other sites' pages, and the ways to send the key."""

import pytest
from support.server import CHAT, entry_of, error_of, serving_entries
from support.tiny import user

import forerun

HELLO = {"messages": user("Hello"), "max_tokens": 1}
ORIGINS = ["https://chat.example", "http://localhost:*", "app://*", "http://[::1]:3000"]


@pytest.fixture(scope="module")
def site(tiny_folder):
    names, model = ["llm.example", "*.lan", "192.0.2.7"], forerun.load(tiny_folder, threads=1)
    with model, serving_entries([entry_of(model)], "key", names=names, origins=ORIGINS) as site:
        yield site


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("host.docker.internal:8000", 200),
        ("host.containers.internal", 200),
        ("LLM.example", 200),
        ("desk.lan:80", 200),
        ("192.0.2.7:8000", 200),
        ("192.0.2.8:8000", 403),
        ("llm.example.other.example", 403),
        ("host.docker.internal.other.example", 403),
    ],
)
def test_only_the_allowed_hosts_are_answered(site, host, status):
    assert site.http.get("/v1/models", headers={"Host": host}).status_code == status


def preflight(site, origin):
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
    return site.http.options(CHAT, headers={"Origin": origin, "Authorization": "", **asks})


@pytest.mark.parametrize(
    "origin", ["https://chat.example", "http://localhost:5173", "app://notes", "http://[::1]:3000"]
)
def test_an_allowed_origin_gets_cors_on_answers_and_errors(site, origin):
    asked = preflight(site, origin)
    assert (asked.status_code, asked.headers["access-control-allow-headers"]) == (200, "x-api-key")
    answered = site.http.post(CHAT, json=HELLO | {"stream": True}, headers={"Origin": origin})
    refused = site.http.post(CHAT, json=HELLO, headers={"Origin": origin, "Authorization": ""})
    assert (answered.status_code, refused.status_code) == (200, 401)
    for response in (asked, answered, refused):
        assert response.headers["access-control-allow-origin"] == origin
        assert "access-control-allow-credentials" not in response.headers
    assert "Forerun-Note" in answered.headers["access-control-expose-headers"]


@pytest.mark.parametrize(
    "origin", ["http://chat.example", "https://chat.example.other.example", "null", "http://1:3000"]
)
def test_any_other_origin_gets_none(site, origin):
    for response in (preflight(site, origin), site.http.get("/", headers={"Origin": origin})):
        assert "--allow-origin" in error_of(response, 403)["message"]
        assert "access-control-allow-origin" not in response.headers


def test_the_key_may_come_in_either_header(site):
    def status(bearer, key):
        headers = {"Authorization": bearer, "x-api-key": key}
        return site.http.get("/v1/models", headers=headers).status_code

    assert [status("", "key"), status("Bearer other", "key"), status("Bearer key", "x")] == [
        200
    ] * 3
    assert [status("", "kex"), status("", ""), status("key", "")] == [401] * 3
