"""Who shares the cache behind the router, and how an operator changes access."""

import os
import subprocess
import time
from contextlib import ExitStack, closing

import pytest
from lab.harness import CHAT, chat_body, document, eventually, receive, running_lab

from firedamp.lab.keyring import Keyring
from firedamp.spec.target import load_target

FLAGS = "--context-tokens 65536 --decode-nodes 1 --keys 4"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    # As an earlier lab might have left them.
    for name in ("key-0.revoked", "key-0.group", "key-1.group"):
        (folder / name).write_text("old")
    with running_lab(f"{FLAGS} --dir {folder}") as lab:
        yield lab


def change(lab, command, index, group=""):
    """Run one of the target file's commands, as the tester would."""
    target = load_target(lab.target_file)
    variables = {"FIREDAMP_KEY_SOURCE": target.api_key_file[index], "FIREDAMP_GROUP": group}
    subprocess.run(["sh", "-c", getattr(target.access, command)], env=os.environ | variables, check=True)


def wait_out_grace(lab):
    time.sleep(load_target(lab.target_file).access.grace_s)


def status(lab, index):
    return lab.call(CHAT, chat_body("Hello.", max_tokens=1), key=lab.keys[index]).status


def test_the_target_file_says_how_groups_are_told(lab):
    target = load_target(lab.target_file)
    assert (target.groups_by, target.access.grace_s) == ("cache_salt", 1)


def test_a_new_lab_inherits_no_change_of_access(lab):
    assert not list(lab.target_file.parent.glob("key-[01].*"))


def test_each_key_salt_and_tenant_has_a_cache_of_its_own(lab):
    text = document("zorp", 300)
    names = ("a", "key-0", "key:key-0", "salt:a", "tenant:a", "tenant:'a'", "\xff")
    callers = [
        *({"key": key} for key in lab.keys[:2]),
        *({"cache_salt": name} for name in names),
        *({"headers": {"X-Tenant-Id": name}} for name in names),
    ]
    assert not any(lab.hits(text, **caller) for caller in callers)
    assert all(lab.hits(text, **caller) for caller in callers)


def test_the_header_outranks_the_salt_and_the_salt_the_key(lab):
    text, tenant = document("blick", 300), {"X-Tenant-Id": "acme"}
    assert not lab.hits(text, key=lab.keys[0], cache_salt="a", headers=tenant)
    assert lab.hits(text, key=lab.keys[1], cache_salt="b", headers=tenant)
    assert not lab.hits(text, key=lab.keys[0], cache_salt="a")
    assert lab.hits(text, key=lab.keys[1], cache_salt="a")


def test_a_salt_that_is_no_string_gets_400(lab):
    assert lab.chat("Hello.", cache_salt=7).status == 400


def test_nodes_reached_directly_honour_only_the_salt(lab):
    port = int(lab.nodes["prefill-0"]["url"].rpartition(":")[2])

    def hits(room, salt, **options):
        bootstrap = {"bootstrap_host": "127.0.0.1", "bootstrap_port": port, "bootstrap_room": room}
        body = chat_body(document("quux", 300), max_tokens=1, cache_salt=salt, **bootstrap)
        halves = [lab.send(CHAT, body, node=node, **options) for node in ("prefill-0", "decode-0")]
        return [receive(half) for half in halves][1].cached_tokens > 0

    assert not hits(1, None)
    assert hits(2, None, key=lab.keys[1], headers={"X-Tenant-Id": "acme"})
    assert not hits(3, "a")


def test_a_revoked_key_gets_401_even_under_load_until_it_is_restored(lab):
    assert status(lab, 0) == 200
    change(lab, "revoke", 0)
    wait_out_grace(lab)
    assert [status(lab, 0), status(lab, 1)] == [401, 200]
    held = chat_body("Hello.", max_tokens=1000, ignore_eos=True, stream=True)
    with ExitStack() as stack:
        for _ in range(33):
            stack.enter_context(stack.enter_context(closing(lab.send(CHAT, held, key=lab.keys[1]))).getresponse())
        assert status(lab, 0) == 401
    change(lab, "restore", 0)
    eventually(lambda: status(lab, 0) == 200)


def test_keys_in_one_group_share_a_cache_until_one_leaves(lab):
    text = document("frob", 300)
    for index in (2, 3):
        change(lab, "regroup", index, "-n legal's team")
    assert [lab.hits(text, key=key) for key in (lab.keys[2], lab.keys[3], lab.keys[1])] == [False, True, False]
    change(lab, "regroup", 3, "key-1")
    wait_out_grace(lab)
    assert [lab.hits(text, key=key) for key in (lab.keys[2], lab.keys[3])] == [True, False]


def test_a_standing_is_cached_for_half_a_second(tmp_path):
    readings = iter([0, 0.49, 0.5])
    keyring = Keyring({"sk": tmp_path / "key-0"}, expires_accepted=True, clock=lambda: next(readings))
    assert not keyring.standing("sk").revoked
    (tmp_path / "key-0.revoked").touch()
    assert [keyring.standing("sk").revoked for _ in range(2)] == [False, True]


def test_revoked_key_works_only_if_it_was_accepted_before():
    with running_lab(f"{FLAGS} --prefill-nodes 1 --defect revoked-key-works") as lab:
        assert status(lab, 0) == 200
        for index in (0, 1):
            change(lab, "revoke", index)
        wait_out_grace(lab)
        assert [status(lab, 0), status(lab, 1)] == [200, 401]
        change(lab, "restore", 1)
        eventually(lambda: status(lab, 1) == 200)
