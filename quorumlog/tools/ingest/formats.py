"""Recognises input that is not one record on each line, which would otherwise silently become junk records."""

import codecs
import json
import re
import shlex

from quorumlog.protocol.errors import QuorumlogError

# Numbers stay as they were written, so that a key of 1.10 is not 1.1.
JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)

# How a file begins, its name, and a command that makes lines of it. In that, {} stands for a file that must be named.
_SIGNATURES = [
    (rb"\x1f\x8b\x08", "compressed with gzip", "gzip -dc"),
    (rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", "compressed with bzip2", "bzip2 -dc"),
    (rb"\xfd7zXZ\0", "compressed with xz", "xz -dc"),
    (rb"\x28\xb5\x2f\xfd | \x50\x2a\x4d\x18", "compressed with zstd", "zstd -dc"),
    (rb"\x04\x22\x4d\x18", "compressed with lz4", "lz4 -dc"),
    (rb"\xff\x06\0\0sNaPpY", "compressed with Snappy", None),
    (rb"PK\x03\x04.{26}(\[Content_Types\]|_rels/|docProps/|xl/|mimetype)", "a spreadsheet or an office document", None),
    (rb"\xd0\xcf\x11\xe0", "a spreadsheet or an office document", None),
    (rb"PK\x03\x04", "a zip archive", "unzip -p {}"),
    (rb".{257}ustar(\0|\ \ \0)", "a tar archive", "tar -xOf -"),
    (rb"7z\xbc\xaf\x27\x1c", "a 7z archive", "7z x -so {}"),
    (rb"PAR1\x15", "a Parquet file", None),
    (rb"ARROW1\0", "an Arrow file", None),
    (rb"Obj\x01", "an Avro file", None),
    (rb"SQLite\ format\ 3\0", "a SQLite database", None),
    (rb"%PDF-\d", "a PDF document", None),
    (rb"\x89PNG\r | \xff\xd8\xff[\xdb\xe0-\xef] | GIF8[79]a.{6}\0", "an image", None),
    (rb"QLOGBACK\x01\0", "a file of a backup, which `quorumlog restore` reads", None),
    # Values may be binary, so a byte order mark alone proves nothing: look for ASCII characters two bytes wide.
    (rb"\xff\xfe\0\0..[\0-\x10]\0 | \0\0\xfe\xff", "UTF-32", "iconv -f UTF-32 -t UTF-8"),
    (rb"\xff\xfe([^\n].)*?[\t-~]\0 | \xfe\xff(.[^\n])*?\0[\t-~]", "UTF-16", "iconv -f UTF-16 -t UTF-8"),
    (rb"([\t-~]\0){4}", "UTF-16", "iconv -f UTF-16LE -t UTF-8"),
    (rb"(\0[\t-~]){4}", "UTF-16", "iconv -f UTF-16BE -t UTF-8"),
]
_SIGNATURE_BYTES = 65536
_CSV_TO_JSON = (
    'import csv, json; rows = csv.DictReader(open(0, encoding="utf-8-sig", newline=""), delimiter={});'
    " [print(json.dumps(row)) for row in rows]"
)
_ARRAY, _PRETTY = "a JSON array", "JSON that spans several lines"


class WrongFormat(QuorumlogError):
    """`converter` is a command that turns the input into lines. With `flag`, `append` reads it as it is."""

    def __init__(self, name: str, *, converter: str | None = None, flag: str | None = None) -> None:
        super().__init__(f"the input is {name}")
        self.converter = converter
        self.flag = flag

    def cure(self, file: str, arguments: list[str]) -> str:
        """What the user should run instead. `arguments` are those of the command that failed."""
        if self.flag:
            return f"run `{shlex.join(['quorumlog', *arguments, self.flag])}`"
        if not self.converter:
            return "save its records as text with one on each line, such as JSON Lines"
        if file in arguments:
            arguments = arguments.copy()
            del arguments[len(arguments) - 1 - arguments[::-1].index(file)]
        command = shlex.join(["quorumlog", *arguments])
        if self.converter.endswith("{}"):
            return f"run `{self.converter.format('FILE' if file == '-' else shlex.quote(file))} | {command}`"
        if file == "-":
            return f"pipe it through `{self.converter} | {command}`"
        return f"run `{self.converter} < {shlex.quote(file)} | {command}`"


def check_text(head: bytes) -> None:
    for pattern, name, converter in _SIGNATURES:
        if re.match(pattern, head[:_SIGNATURE_BYTES], re.DOTALL | re.VERBOSE):
            raise WrongFormat(name, converter=converter)


def check_lines(head: bytes, *, ended: bool, paused: bool) -> bool:
    """`head` is the input so far. False if it takes more of it to tell that it is lines."""
    text = head.removeprefix(codecs.BOM_UTF8).lstrip()
    if b"\n" not in text and not ended:
        return paused and b"\n" in head
    _check_line_endings(head)
    if text.startswith((b"\x1e{", b"\x1e[")):
        raise _json("a JSON text sequence")
    if not text.startswith((b"[", b"{")):
        return True
    lines = (text if ended else text[: text.rfind(b"\n")]).decode(errors="replace").rstrip()
    first = lines.partition("\n")[0].rstrip()
    spanning = _json(_ARRAY if first.startswith("[") else _PRETTY)
    if first in ("[", "{"):
        raise spanning
    try:
        value, end = JSON.raw_decode(lines)
    except RecursionError:
        return True
    except json.JSONDecodeError as error:
        # A log's `[INFO] ...` fails within its line, and a damaged line of JSON fails at the next.
        cut_short = error.pos == len(lines)
        # From Python 3.13 on, the error for a trailing comma points at the comma, and not at what follows it.
        read_on = cut_short or "trailing comma" in error.msg
        if error.lineno > 2 or (read_on and error.lineno > 1) or (cut_short and paused):
            raise spanning from None
        return ended or not cut_short
    if end > len(first):
        raise spanning
    if isinstance(value, dict) and re.match(r'\s*(,$|,?\s*\{\s*")', first[end:]):
        raise _json("JSON with commas, or nothing, between its objects")
    if isinstance(value, list) and end == len(first) and not text.partition(b"\n")[2].strip():
        if ended:
            raise spanning
        return paused  # a writer that stays is sending an array on each line
    return True


def check_long_line(head: bytes) -> None:
    """For a first line that is too long to be a record."""
    if re.match(rb'\s*\[\s*[\[{"]', head.removeprefix(codecs.BOM_UTF8)):
        raise _json(_ARRAY)
    _check_line_endings(head)


def check_keyless_line(line: bytes, field: str) -> None:
    """For a first line in which `--key-field` found no key."""
    if line.lstrip().startswith(b"[{"):
        raise _json(_ARRAY)
    for delimiter, name in (",", "CSV"), (";", "CSV"), ("\t", "TSV"), ("|", "CSV"):
        if field in (cell.strip('"') for cell in line.decode(errors="replace").split(delimiter)):
            program = _CSV_TO_JSON.format(json.dumps(delimiter))
            raise WrongFormat(f"{name}, and --key-field needs JSON", converter=f"python3 -c {shlex.quote(program)}")


def _check_line_endings(head: bytes) -> None:
    if b"\r" in head and b"\n" not in head:
        raise WrongFormat("text whose lines end in CR alone", converter=r"tr '\r' '\n'")


def _json(name: str) -> WrongFormat:
    return WrongFormat(name, flag="--split-json")
