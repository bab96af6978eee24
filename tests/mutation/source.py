"""Edits the functions of a loaded module in memory. There is no way back, so only a forked process does it."""

import ast
import gc
import operator
from collections import defaultdict
from importlib import import_module
from inspect import iscode, isfunction

from .mutants import functions_of, mutants_of

_OPERATORS = {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"}


class Source:
    """If `only` names any functions, the rest of the file is left alone."""

    def __init__(self, path, only=()):
        self.path = path
        self.only = only
        self.module = import_module("quorumlog." + path.removesuffix(".py").replace("/", "."))
        with open(filename := self.module.__file__) as file:
            self._tree = ast.parse(file.read())
        self.mutants = [mutant for mutant in mutants_of(self._tree) if self.includes(mutant.function)]
        self._using_super = [it for _, it in functions_of(self._tree) if "super()" in ast.unparse(it)]
        self._functions = [it for it in gc.get_objects() if isfunction(it) and it.__code__.co_filename == filename]

    def includes(self, function):
        return not self.only or function in self.only

    def mutate(self, mutant):
        self._install(lambda node: mutant.replacement if node is mutant.node else node)

    def add_probes(self, reached):
        """From now on `reached` gains each mutant that would have computed something else than the real code did."""

        def reach(number):
            reached.add(self.mutants[number])

        def decide(number, value):
            if bool(value) != self.mutants[number].forced:
                reach(number)
            return value

        def compare(number, name, left, right):
            if left == right:
                reach(number)
            return getattr(operator, name)(left, right)

        numbers = defaultdict(list)
        for number, mutant in enumerate(self.mutants):
            numbers[mutant.node].append(number)

        def probe(node):
            for number in sorted(numbers[node], key=lambda number: self.mutants[number].forced is not None):
                if isinstance(node, ast.stmt):
                    return [ast.Expr(_call("_reach", number)), node]
                if self.mutants[number].forced is not None:
                    node = _call("_decide", number, node)
                elif isinstance(node, ast.Compare) and len(node.ops) == 1:
                    node = _call("_compare", number, _OPERATORS[type(node.ops[0])], node.left, *node.comparators)
                else:
                    node = ast.BoolOp(ast.Or(), [_call("_reach", number), node])
            return node

        vars(self.module).update(_reach=reach, _decide=decide, _compare=compare)
        self._install(probe)

    def _install(self, rewrite):
        class Rewriter(ast.NodeTransformer):
            def visit(self, node):
                return rewrite(self.generic_visit(node))

        # A method that had lost its `super()` would have another closure, and its code could not be swapped in.
        for function in self._using_super:
            function.body.append(ast.Expr(ast.Name("super", ast.Load())))
        tree = ast.fix_missing_locations(Rewriter().visit(self._tree))
        codes = {_place(code): code for code in _nested(compile(tree, self.module.__file__, "exec"))}
        for function in self._functions:
            if "<" not in function.__code__.co_qualname:  # the others are made anew by the function around them
                function.__code__ = codes[_place(function.__code__)]


def _call(name, *arguments):
    nodes = [it if isinstance(it, ast.AST) else ast.Constant(it) for it in arguments]
    return ast.Call(ast.Name(name, ast.Load()), nodes, [])


def _place(code):
    return code.co_qualname, code.co_firstlineno


def _nested(code):
    for inner in filter(iscode, code.co_consts):
        yield inner
        yield from _nested(inner)
