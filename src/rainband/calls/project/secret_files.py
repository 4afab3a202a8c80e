"""Tells the files that hold secrets, by their names and by what is in them."""

import re
from pathlib import Path

SECRET = "it looks like a secret"

_KEY_NAME = (
    r"id_(rsa|dsa|ecdsa|ed25519)([-_][\w-]+)?|_?netrc|pgpass|pypirc|htpasswd|rclone\.conf"
    r"|.*\.(token|key|p8|p12|pfx|jks|keystore|keytab|ppk|kdbx|ovpn|env|secrets?|kubeconfig)"
    r"|.*\.(tfvars|tfstate)(\.json)?|client_secret.*\.json"
)
_STAGE = r"([-_.](prod|production|dev|development|stage|staging|test|local|backup|old))*"
# Not `tokens`, which is a vocabulary, nor `token` at the start, as in `token_counts.json`.
_SUBJECT = (
    r"(.*[-_. ])?(secrets?|credentials?|creds|passwords?|passwd|kube[-_]?config|token"
    r"|(api|access|secret|private)[-_]?keys?|service[-_]?account([-_]key)?)"
    r"|kaggle(?=\.json)|(openai|wandb|hf|aws)[-_]?key|env(?=\.(prod|production|local|staging)$)"
)
_SETTINGS = r"(\.(json|ya?ml|toml|ini|cfg|conf|txt|csv|xml|properties|pickle|sh))?"
_COPY = r"( \(\d+\))?"
_NAME = re.compile(
    rf"(?i)({_KEY_NAME}|({_SUBJECT}){_STAGE}{_COPY}{_SETTINGS})(~|\.(bak|backup|old|orig))?"
)
_FOLDER = re.compile(r"(?i)secrets?|credentials|creds")

# As a file of its own, or as a string in JSON or YAML.
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(\s|\\[rn])+[A-Za-z0-9+/]{4}")
_TOKEN = re.compile(
    rb"\b(hf_[A-Za-z]{34}\b|gh[pousr]_[A-Za-z0-9]{36}\b|github_pat_\w{60}|glpat-[\w-]{20}"
    rb"|sk-(ant|proj)-[\w-]{40}|xox[bp]-\d+-[\w-]{20}|A[KS]IA[A-Z2-7]{16}\b"
    rb"|(?i:aws_secret_access_key)[\s\"']*[=:][\s\"']*[A-Za-z0-9+/]{40}"
    rb"|client-key-data: *[A-Za-z0-9+/]{40}"
    rb"|rb[umn]_[\w-]{43}|(join|login)\d-[a-z2-7]{52})"
)
_LARGEST_READ = 100_000


def has_secret_name(path: Path, is_folder: bool) -> bool:
    if is_folder:
        return bool(_FOLDER.fullmatch(path.name)) and not (path / "__init__.py").exists()
    return bool(_NAME.fullmatch(path.name))


def holds_secret(file: Path) -> bool:
    """A program would not run without its code, so a token does not hold a Python file back."""
    return _holds(file, _PRIVATE_KEY, *([] if file.suffix == ".py" else [_TOKEN]))


def is_secret_code(file: Path) -> bool:
    """For a Python file that nothing is known to import."""
    return bool(_NAME.fullmatch(file.stem)) or _holds(file, _PRIVATE_KEY, _TOKEN)


def _holds(file: Path, *signs: re.Pattern[bytes]) -> bool:
    text = file.read_bytes() if file.stat().st_size <= _LARGEST_READ else b""
    return any(sign.search(text) for sign in signs)
