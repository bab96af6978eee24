"""The one-step changes that can be made to a file's functions, each named by its text and not by its line."""

import ast
import copy
from collections import Counter
from hashlib import sha256

from msgspec import Struct

BOUNDARIES = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt}
_OPPOSITES = {"any": "all", "all": "any"}
_LATER_INDEXES = {"commit_index": "last_index", "durable_index": "last_index", "match_index": "next_index"}
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Mutant(Struct, eq=False):
    function: str
    change: str
    digest: str  # of the function's code, and of the replacement
    node: ast.AST
    replacement: ast.AST
    forced: bool | None = None  # of a condition: the value that it is given


def functions_of(tree, prefix=""):
    for node in tree.body:
        if isinstance(node, ast.ClassDef):
            yield from functions_of(node, f"{prefix}{node.name}.")
        elif isinstance(node, _FUNCTIONS):
            yield prefix + node.name, node


def mutants_of(tree):
    for name, function in functions_of(tree):
        code, seen = ast.dump(function), Counter()
        for parent, node in _walk(function):
            for replacement, *forced in _changes(node, parent):
                change = f"{_text(node)} => {forced[0] if forced else _text(replacement)}"
                digest = sha256((code + ast.dump(replacement)).encode()).hexdigest()[:12]
                seen[change] += 1
                suffix = f" #{seen[change]}" if seen[change] > 1 else ""
                yield Mutant(name, change + suffix, digest, node, replacement, *forced)


def _text(node):
    return ast.unparse(node).replace("'", '"')


def _walk(parent):
    """Leaves out what only describes: annotations, assertions, log lines and the text of messages."""
    for field, value in ast.iter_fields(parent):
        if field in ("annotation", "returns", "decorator_list") or isinstance(value, ast.arguments):
            continue
        for node in value if isinstance(value, list) else [value]:
            if isinstance(node, ast.AST) and not isinstance(node, ast.Assert | ast.JoinedStr) and not _logs(node):
                yield parent, node
                yield from _walk(node)


def _logs(node):
    return isinstance(node, ast.Expr) and ast.unparse(node).startswith("logger.")


def _changes(node, parent):
    if _can_be_deleted(node, parent):
        yield (ast.Pass(),)
    for forced in _forced_values(node, parent):
        # The condition is still worked out, since it may have effects of its own.
        yield ast.Subscript(ast.Tuple([node, ast.Constant(forced)], ast.Load()), ast.Constant(1), ast.Load()), forced
    match node:
        case ast.Compare(left, ops, comparators):
            for at, op in enumerate(ops):
                if type(op) in BOUNDARIES:
                    yield (ast.Compare(left, [*ops[:at], BOUNDARIES[type(op)](), *ops[at + 1 :]], comparators),)
        case ast.BinOp(left, ast.Add() | ast.Sub()):
            yield (left,)
        case ast.Call(ast.Name("min" | "max"), [first, second], []):
            yield from [(first,), (second,)]
        case ast.Call(ast.Name(name), arguments, []) if name in _OPPOSITES:
            yield (ast.Call(ast.Name(_OPPOSITES[name], ast.Load()), arguments, []),)
        case ast.Constant(bool(value)) if not isinstance(parent, ast.While):
            yield (ast.Constant(not value),)
        case ast.Attribute(owner, name, ast.Load()) if name in _LATER_INDEXES:
            if name == "match_index" or ast.unparse(owner).endswith("log"):
                later = copy.copy(node)
                later.attr = _LATER_INDEXES[name]
                yield (later,)


def _can_be_deleted(node, parent):
    if isinstance(parent, ast.If) and parent.body == [node] and not parent.orelse:
        return False  # the same as a condition that is never true
    match node:
        case ast.Expr(value):
            return not isinstance(value, ast.Constant)
        case ast.Assign([target, *_]) if isinstance(parent, _FUNCTIONS):
            names = target.elts if isinstance(target, ast.Tuple) else [target]
            first_binding = parent.name == "__init__" or any(isinstance(name, ast.Name) for name in names)
            return not first_binding  # without which the function only crashes
        case ast.Assign() | ast.AugAssign() | ast.Delete() | ast.Raise() | ast.Break() | ast.Continue():
            return True
    return isinstance(node, ast.Return) and node.value is None


def _forced_values(node, parent):
    tests = parent.ifs if isinstance(parent, ast.comprehension) else [getattr(parent, "test", None)]
    if isinstance(parent, ast.BoolOp) and node in parent.values:
        return [isinstance(parent.op, ast.And)]  # as if the operand were not there
    if isinstance(node, ast.Constant) or isinstance(parent, ast.UnaryOp):
        return []
    if node not in tests and not isinstance(node, ast.Compare):
        return []
    if isinstance(node, ast.BoolOp):  # for the other value, each operand is forced in turn
        return [isinstance(node.op, ast.Or)]
    return [False] if isinstance(parent, ast.While) else [True, False]
