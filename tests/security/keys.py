"""A small authority and a token file, written where brokers can read them."""

import trustme

PEER_SECRET = "peer-7c41d09be2a35f68"
RIGHTS = {
    "root": 'admin = ["*"]',
    "reader": 'read = ["orders"]\ngroups = ["billing*"]',
    "writer": 'write = ["orders", "new.*"]',
    "team": 'admin = ["team.*"]',
    "watcher": "monitor = true",
}
TOKENS = {name: f"{name}-5e0b93a7c18d42f6" for name in RIGHTS}
WRONG = "wrong-5e0b93a7c18d42f6"
SECRETS = [PEER_SECRET, WRONG, *TOKENS.values()]


def token_file(rights=RIGHTS, peer_secret=PEER_SECRET):
    tables = [f'[tokens.{name}]\nsecret = "{TOKENS[name]}"\n{text}\n' for name, text in rights.items()]
    return "\n".join([f"peer_secret = {peer_secret!r}\n", *tables])


class Keys:
    def __init__(self, folder, hosts):
        folder.mkdir(exist_ok=True)
        self.hosts = hosts
        self.authority = trustme.CA()
        self.ca, self.cert, self.key, self.tokens = (folder / it for it in ("ca.pem", "cert.pem", "key.pem", "t.toml"))
        self.trust(self.authority)
        self.issue(self.authority)
        self.tokens.write_text(token_file())

    @property
    def tls(self):
        return {"tls_cert": self.cert, "tls_key": self.key, "tls_ca": self.ca}

    def trust(self, *authorities):
        self.ca.write_bytes(b"".join(authority.cert_pem.bytes() for authority in authorities))

    def issue(self, authority, **options):
        leaf = authority.issue_cert(*self.hosts, **options)
        leaf.cert_chain_pems[0].write_to_path(self.cert)
        leaf.private_key_pem.write_to_path(self.key)
