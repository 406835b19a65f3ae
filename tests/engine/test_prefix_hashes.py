import hashlib
import struct

import pytest

import instrumented_engine as ie
from instrumented_engine.telemetry.prefix_hashes import KEY_FILE_VARIABLE, KEY_VARIABLE, PrefixHasher

SECRET = "correct horse battery"
PROMPT = list(range(130))


@pytest.fixture
def hasher(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, SECRET)
    return PrefixHasher.from_environment()


def hashes(hasher, prompt=PROMPT, salt=None, adapter=None):
    return hasher.attributes(prompt, salt, adapter)["tracekit.cache.prefix_hashes"]


def test_hashes_are_equal_as_far_as_the_prompts_are(hasher):
    assert hasher.attributes(PROMPT, None, None)["tracekit.cache.prefix_lengths"] == [16, 32, 48, 64, 96, 128]
    edited = hashes(hasher, [*PROMPT[:48], 999, *PROMPT[49:]])
    assert [ours == theirs for ours, theirs in zip(hashes(hasher), edited, strict=True)] == [True] * 3 + [False] * 3
    assert hashes(hasher, PROMPT[:64]) == hashes(hasher)[:4]
    assert hasher.attributes(PROMPT[:15], None, None) == {}


def test_a_hash_is_what_every_release_must_compute(hasher):
    message, key = b'["s", "a"]' + struct.pack("<32I", *range(32)), hashlib.blake2b(SECRET.encode()).digest()
    expected = int(hashlib.blake2b(message, key=key, digest_size=8).hexdigest(), 16) >> 11
    assert hashes(hasher, salt="s", adapter="a")[1] == expected


def test_another_key_salt_or_adapter_shares_no_hash(hasher):
    others = (hashes(hasher, salt="x"), hashes(hasher, adapter="x"), hashes(PrefixHasher(b"another key")))
    assert len(set(hashes(hasher)).union(*others)) == 4 * 6


def test_a_file_gives_the_same_key_as_the_variable(hasher, monkeypatch, tmp_path):
    (tmp_path / "key").write_text(f"{SECRET}\n")
    monkeypatch.delenv(KEY_VARIABLE)
    assert PrefixHasher.from_environment() is None
    monkeypatch.setenv(KEY_FILE_VARIABLE, str(tmp_path / "key"))
    assert hashes(PrefixHasher.from_environment()) == hashes(hasher)
    assert repr(hasher) == "PrefixHasher()"


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({KEY_VARIABLE: "horse"}, "must have 16 to"),
        ({KEY_FILE_VARIABLE: SECRET}, "cannot read the file"),
        ({KEY_VARIABLE: SECRET, KEY_FILE_VARIABLE: "key"}, "not both"),
    ],
)
def test_a_bad_key_is_refused_without_being_quoted(monkeypatch, variables, words):
    for name, text in variables.items():
        monkeypatch.setenv(name, text)
    with pytest.raises(ie.EngineError, match=words) as refusal:
        PrefixHasher.from_environment()
    assert "horse" not in str(refusal.value)
