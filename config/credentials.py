"""A process's tokens and certificates, which are reloaded when their files change."""

import errno
import logging
import ssl
from collections.abc import Callable
from functools import partial
from pathlib import Path

from quorumlog.protocol.cluster import Problem

from .certificates import TlsIdentity, trusting
from .loader import SettingsError
from .settings import ListenerSettings, Settings
from .token_fallback import remaining_rights
from .tokens import Keyring, load_keyring

logger = logging.getLogger(__name__)


class Credentials:
    """Read each attribute anew for each connection, since another thread replaces them. None turns that check off."""

    def __init__(self, keyring: Keyring | None = None) -> None:
        self.keyring = keyring
        self.identity: TlsIdentity | None = None  # for listening, and for dialling as a broker
        self.trust: ssl.SSLContext | None = None  # for dialling as a client

    def problems(self) -> list[Problem]:
        return []


class FileCredentials(Credentials):
    """A wrong file raises SettingsError at start. Later it is reported as a problem, and can only take rights away."""

    def __init__(self, settings: ListenerSettings) -> None:
        super().__init__()
        self._settings = settings
        self._objection: str | None = None
        self._last_valid: Keyring | None = None  # from the last token file that was right
        self._sources: list[_WatchedFiles] = []
        if isinstance(settings, Settings) and (token_file := settings.token_file):
            fallback = "tokens keep only those of their rights that the sound parts of the file still give"
            self._sources.append(
                _WatchedFiles([token_file], partial(self._load_tokens, token_file, settings), fallback)
            )
        if files := [file for file in (settings.tls_cert, settings.tls_key, settings.tls_ca) if file]:
            self._sources.append(_WatchedFiles(files, self._load_certificates, "the certificates in use are kept"))

    @property
    def has_files(self) -> bool:
        return bool(self._sources)

    def problems(self) -> list[Problem]:
        return [problem for source in self._sources if (problem := source.problem)]

    def refresh(self) -> None:
        """Call it every second or so, off the event loop."""
        for source in self._sources:
            source.refresh()

    def _load_tokens(self, file: Path, settings: Settings) -> None:
        try:
            keyring = load_keyring(file)
            needed = len(settings.peers) > 1 or settings.join or (self._last_valid and self._last_valid.peer_secrets)
            if needed and not keyring.peer_secrets:
                raise SettingsError(
                    f"the token file {file} has no peer_secret, by which brokers know each other: "
                    'begin it with peer_secret = "...", the same on every broker'
                )
        except SettingsError:
            if self._last_valid:
                self.keyring = remaining_rights(
                    self._last_valid, (_read(file) or b"").decode("utf-8-sig", errors="replace")
                )
            raise
        self.keyring = self._last_valid = keyring

    def _load_certificates(self) -> None:
        settings, identity, objection = self._settings, None, None
        trust = trusting(settings.tls_ca)
        if settings.tls_cert and settings.tls_key:
            identity = TlsIdentity(settings.tls_cert, settings.tls_key, settings.tls_ca)
        if identity and isinstance(settings, Settings) and (objection := identity.objection(settings.address.host)):
            problem = (
                f"other brokers would refuse {settings.tls_cert} ({objection}): it must be current, name "
                f"{settings.address.host}, be signed by --tls-ca, and allow both serverAuth and clientAuth"
            )
            if self.identity and not self._objection:
                raise SettingsError(problem)
            logger.warning("%s", problem)  # a lone broker's clients may know it by another name or authority
        self.identity, self.trust, self._objection = identity, trust, objection


class _WatchedFiles:
    """Files that are loaded together, once two polls find the same contents, so that none is read half written."""

    def __init__(self, files: list[Path], load: Callable[[], None], fallback: str) -> None:
        self.problem: Problem | None = None
        self._files = files
        self._load = load
        self._fallback = fallback
        self._loaded = self._seen = self._contents()
        load()

    def refresh(self) -> None:
        problem = None
        try:
            before, self._seen = self._seen, self._contents()
            if self._seen != before or (self._seen == self._loaded and not self.problem):
                return
            self._load()
            logger.info("reloaded %s", ", ".join(map(str, self._files)))
        except Exception as error:  # whatever it is, later changes must still be followed
            problem = Problem("credentials", "warning", str(error), f"correct it; until then {self._fallback}")
            if problem != self.problem:
                logger.error("%s; %s", error, self._fallback)
        self._loaded, self.problem = self._seen, problem

    def _contents(self) -> list[bytes | None]:
        return list(map(_read, self._files))


def _read(file: Path) -> bytes | None:
    try:
        return file.read_bytes()
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):  # these say nothing about the file
            raise
        return None
