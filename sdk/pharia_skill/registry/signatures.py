"""Signatures by a key, as cosign 3 writes and reads them.

A signature is a Sigstore bundle. It holds a DSSE envelope around an in-toto statement, which names
the digest of a skill's manifest. No certificate and no transparency log takes part.
"""

import base64
import hashlib
import json
from collections.abc import Callable, Iterable

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt
from nacl.exceptions import CryptoError
from nacl.secret import SecretBox

PrivateKey = ec.EllipticCurvePrivateKey
PublicKey = ec.EllipticCurvePublicKey

BUNDLE = "application/vnd.dev.sigstore.bundle.v0.3+json"
PREDICATE = "https://sigstore.dev/cosign/sign/v1"
_STATEMENT = "application/vnd.in-toto+json"
_ALGORITHM = ec.ECDSA(hashes.SHA256())
_ONLY_P256 = "it is no ECDSA P-256 key, the kind that `cosign generate-key-pair` makes"


class BadKey(ValueError):
    """The message is a clause about the key."""


def private_key(pem: bytes, password: Callable[[], str]) -> PrivateKey:
    """From cosign's file or from OpenSSL's. The password is asked for only if there is one."""
    try:
        if b"ENCRYPTED SIGSTORE" in pem or b"ENCRYPTED COSIGN" in pem:
            key = serialization.load_der_private_key(_unsealed(pem, password()), None)
        else:
            secret = password().encode() if b"ENCRYPTED" in pem else None
            key = serialization.load_pem_private_key(pem, secret)
    except (CryptoError, LookupError, TypeError, UnsupportedAlgorithm, ValueError):
        wrong = "its password is wrong, or it is damaged"
        raise BadKey(wrong if b"ENCRYPTED" in pem else "it is no private key in PEM") from None
    if not (isinstance(key, PrivateKey) and isinstance(key.curve, ec.SECP256R1)):
        raise BadKey(_ONLY_P256)
    return key


def public_key(pem: bytes) -> PublicKey:
    try:
        key = serialization.load_pem_public_key(pem)
    except (UnsupportedAlgorithm, ValueError):
        raise BadKey("it is no public key in PEM, such as cosign.pub") from None
    if not (isinstance(key, PublicKey) and isinstance(key.curve, ec.SECP256R1)):
        raise BadKey(_ONLY_P256)
    return key


def sign(key: PrivateKey, digest: str) -> bytes:
    """The bundle that says that `key` signed the manifest with this digest."""
    statement = {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [{"digest": {"sha256": digest.removeprefix("sha256:")}}],
        "predicateType": PREDICATE,
        "predicate": {},
    }
    payload = json.dumps(statement).encode()
    public = key.public_key().public_bytes(
        serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    bundle = {
        "mediaType": BUNDLE,
        "verificationMaterial": {"publicKey": {"hint": _base64(hashlib.sha256(public).digest())}},
        "dsseEnvelope": {
            "payload": _base64(payload),
            "payloadType": _STATEMENT,
            "signatures": [{"sig": _base64(key.sign(_signed_bytes(payload), _ALGORITHM))}],
        },
    }
    return json.dumps(bundle).encode()


def is_signed(bundle: bytes, digest: str, keys: Iterable[PublicKey]) -> bool:
    """Whether the bundle shows that one of the keys signed the manifest with this digest."""
    try:
        envelope = json.loads(bundle)["dsseEnvelope"]
        payload = base64.b64decode(envelope["payload"])
        [signature] = [base64.b64decode(each["sig"]) for each in envelope["signatures"]]
        if not any(_verifies(key, signature, payload) for key in keys):
            return False
        statement = json.loads(payload)
        subjects = [f"sha256:{subject['digest']['sha256']}" for subject in statement["subject"]]
        # The same key may attest other things, such as that a scan of the skill failed.
        return statement["predicateType"] == PREDICATE and digest in subjects
    except (LookupError, RecursionError, TypeError, ValueError):
        return False


def _verifies(key: PublicKey, signature: bytes, payload: bytes) -> bool:
    try:
        key.verify(signature, _signed_bytes(payload), _ALGORITHM)
    except InvalidSignature:
        return False
    return True


def _signed_bytes(payload: bytes) -> bytes:
    """DSSE's pre-authentication encoding."""
    return f"DSSEv1 {len(_STATEMENT)} {_STATEMENT} {len(payload)} ".encode() + payload


def _unsealed(pem: bytes, password: str) -> bytes:
    sealed = json.loads(base64.b64decode(pem.split(b"-----")[2]))
    salt, cost = base64.b64decode(sealed["kdf"]["salt"]), sealed["kdf"]["params"]
    scrypt = Scrypt(salt, SecretBox.KEY_SIZE, cost["N"], cost["r"], cost["p"])
    return SecretBox(scrypt.derive(password.encode())).decrypt(
        base64.b64decode(sealed["ciphertext"]), base64.b64decode(sealed["cipher"]["nonce"])
    )


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
