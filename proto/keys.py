"""A federation's keys, made by the openssl program.

The server's key signs each site's certificate.
A site's file holds its key, its certificate and the server's certificate.
"""

import re
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

from ..config import Refusal
from ..runtime import storage

# The name in the server's certificate. Sites check this name instead of the server's host name, so the
# server may have any address.
SERVER_NAME = "fedgate"
OPENSSL_CONFIG = f"""
[req]
distinguished_name = name
[name]
[server]
basicConstraints = critical, CA:true
subjectAltName = DNS:{SERVER_NAME}
[site]
basicConstraints = critical, CA:false
extendedKeyUsage = clientAuth
"""


def issue(folder: Path, clients: int) -> None:
    """Write server.pem and each site-<n>.pem, unless the file already exists."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    storage.write(folder / ".gitignore", "*\n")
    if not (folder / "server.pem").exists() and any(folder.glob("site-*.pem")):
        raise Refusal(
            f"{folder} has site keys but no server.pem: restore it, or delete the folder to make new keys"
        )
    for name in ["server"] + [f"site-{n}" for n in range(clients)]:
        if not (folder / f"{name}.pem").exists():
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                storage.write(
                    folder / f"{name}.pem", make_key_file(name, Path(scratch)), private=True
                )


def make_key_file(name: str, scratch: Path) -> bytes:
    def openssl(command: str, stdin: bytes = b"") -> bytes:
        if not shutil.which("openssl"):
            raise Refusal("the server makes its keys with the openssl program: install it")
        done = subprocess.run(
            ["openssl", *command.split()], input=stdin, cwd=scratch, capture_output=True
        )
        if done.returncode:
            raise Refusal(
                f"openssl could not make a key ({done.stderr.decode(errors='replace')}): upgrade it"
            )
        return done.stdout

    (scratch / "config").write_text(OPENSSL_CONFIG)
    key = openssl("ecparam -name prime256v1 -genkey -noout")
    (scratch / "key").write_bytes(key)
    request = f"req -new -config config -key key -subj /CN={name}"
    certificate_flags = f"-sha256 -days 36500 -set_serial {secrets.randbits(63)}"
    if name == "server":
        return key + openssl(f"{request} -x509 -extensions server {certificate_flags}")
    sign = f"x509 -req -CA ../server.pem -extfile config -extensions site {certificate_flags}"
    _, server_certificate = read(scratch.parent / "server.pem", parts=2)
    return key + openssl(sign, stdin=openssl(request)) + server_certificate


def read(path: Path, parts: int) -> list[bytes]:
    """Return a key file's PEM blocks: the key, then the certificates. There must be `parts` blocks."""
    if not path.is_file():
        raise Refusal(
            f"there is no key file {path}: copy this site's site-<n>.pem from the server's keys folder"
        )
    blocks = re.findall(
        rb"(-----BEGIN [A-Z ]+-----)([^-]+)(-----END [A-Z ]+-----)", path.read_bytes()
    )
    if len(blocks) != parts:
        raise Refusal(
            f"{path} is not a key file for this role: copy it again from the server's keys folder"
        )
    # Rebuild the lines of each block, since a pasted key may be indented, or have lost its line breaks.
    return [b"\n".join([begin, *body.split(), end, b""]) for begin, body, end in blocks]


def site_file(given: Path | None) -> Path:
    files = [given] if given else sorted(Path().glob("site-*.pem"))
    if not files:
        raise Refusal(
            "no key: copy this site's site-<n>.pem here from the server's keys folder, or give --key"
        )
    if len(files) > 1:
        raise Refusal(f"there are {len(files)} site-*.pem keys here: choose one with --key")
    return files[0]


def of_site(given: Path | None) -> list[bytes]:
    return read(site_file(given), parts=3)
