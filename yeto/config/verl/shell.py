"""Follows a bash script as it would go with no variable set and no argument, and lists the commands that it would run.

Where only running a command would tell which way the script goes, that is a `Guess`. Any guess can be turned round.
"""

import fnmatch
import functools
import operator
import os
import re
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field

import tree_sitter_bash
from tree_sitter import Language, Node, Parser, Query, QueryCursor

from yeto.config.verl.words import LONGEST_VALUE, Expander, Word, known, shown, unknown

_MOST_STEPS = 20_000
_ALWAYS_WORK = {
    ":",
    "true",
    "set",
    "mkdir",
    "ulimit",
    "trap",
    "wait",
    "sleep",
    "tee",
    "touch",
    "rm",
    "exit",
    "source",
    ".",
}
_COMPARISONS: dict[str, Callable[[int, int], bool]] = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}


class TooComplex(Exception):
    """The script loops or nests beyond what a launch script needs."""


class _Jump(Exception):
    """`exit 0`, `return`, `break` or `continue`."""

    def __init__(self, command: str, succeeds: bool = True) -> None:
        super().__init__(command)
        self.command = command
        self.succeeds = succeeds


@dataclass(frozen=True)
class Guess:
    line: int
    command: str
    succeeds: bool = field(compare=False)


@dataclass
class Trace:
    commands: list[list[Word]] = field(default_factory=list)
    guesses: list[Guess] = field(default_factory=list)
    unread_lines: list[int] = field(default_factory=list)
    """Those that the parser could not read."""


@functools.lru_cache(64)
def _parsed(source: str) -> Node:
    """The parser takes `$(((` for a command's output, and ends a word inside `$A/$B/c`. So both are respelled."""
    source = re.sub(r"(?<![\\$])\$([A-Za-z_]\w*|[0-9])", r"${\1}", source.replace("$(((", "$(( ("))
    parser = Parser(Language(tree_sitter_bash.language()))
    text = source.encode()
    # It also takes a line such as `A=1 B=2` for the start of the next line's command, unless the line has a `;`.
    prefixes = QueryCursor(Query(Language(tree_sitter_bash.language()), "(command (variable_assignment) @prefix)"))
    ends = {node.end_byte for node in prefixes.captures(parser.parse(text).root_node).get("prefix", [])}
    for end in sorted(ends, reverse=True):
        if re.compile(rb"[ \t]*(#.*)?\n").match(text, end):
            text = text[:end] + b";" + text[end:]
    return parser.parse(text).root_node


def _is_cut_short(assignment: Node) -> bool:
    """Whether the parser has ended it in the middle of a word."""
    following = assignment.next_sibling
    return following is not None and following.is_named and following.start_byte == assignment.end_byte


def _source(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def _statements(nodes: Sequence[Node]) -> list[Node]:
    return [node for node in nodes if node.is_named and node.type != "comment"]


def _test(words: list[str], *, has_patterns: bool) -> bool | None:
    """The result of `[ words ]`, or None if only running it would tell."""
    for joiners, decisive in ((("-o", "||"), True), (("-a", "&&"), False)):
        place = next((place for place, word in enumerate(words) if word in joiners and place), None)
        if place and "(" not in words:
            sides = [_test(side, has_patterns=has_patterns) for side in (words[:place], words[place + 1 :])]
            if decisive in sides:
                return decisive
            return None if None in sides else not decisive
    if words[:1] == ["!"] and len(words) > 1:
        result = _test(words[1:], has_patterns=has_patterns)
        return None if result is None else not result
    match list(map(known, words)):
        case []:
            return False
        case [str(text)] | ["-n", str(text)]:
            return text != ""
        case ["-z", str(text)]:
            return text == ""
        case [str(left), "=" | "==" | "!=" as comparison, str(right)]:
            is_equal = fnmatch.fnmatchcase(left, right) if has_patterns else left == right
            return is_equal != (comparison == "!=")
        case [str(left), str(comparison), str(right)] if comparison in _COMPARISONS:
            numbers = [text or "0" if has_patterns else text for text in (left, right)]
            are_numbers = all(re.fullmatch(r"-?[0-9]{1,18}", number) for number in numbers)
            return are_numbers and _COMPARISONS[comparison](*map(int, numbers))
        case ["-f" | "-d" | "-e" | "-s" | "-x", ""]:
            return False
    return None


class _Shell:
    def __init__(self, turned: Set[Guess]) -> None:
        self.trace = Trace()
        self._turned = turned
        self._variables = {"HOME": [Word("~", 0)], "PWD": [Word(os.getcwd(), 0)]}
        self._expander = Expander(self._variables, self._output_of)
        self._functions: dict[str, Node] = {}
        self._output: list[str] = []
        self._steps = 0
        self._line = 0
        self._outer_line: int | None = None
        """Of the command whose text is being read as a script, as by `eval`."""

    def run_text(self, source: str, *, is_inner: bool = True) -> bool:
        before = self._outer_line
        if is_inner:
            self._outer_line = self._line
        try:
            return self._run(_parsed(source))
        finally:
            self._outer_line = before

    def _output_of(self, source: str) -> str:
        outer_output = self._output
        line = self._line
        self._output = []
        self._in_subshell(lambda: self.run_text(source))
        output = "\n".join(self._output)
        self._output = outer_output
        self._line = line
        return unknown(f"$({source})") if known(output) is None else output

    def _in_subshell(self, run: Callable[[], bool]) -> bool:
        before = dict(self._variables)
        try:
            return run()
        except _Jump as jump:
            return jump.succeeds
        finally:
            self._variables.clear()
            self._variables.update(before)

    def _guess(self, command: str, *, succeeds: bool) -> bool:
        guess = Guess(self._line, shown(" ".join(command.split())), succeeds)
        if guess not in self.trace.guesses:
            self.trace.guesses.append(guess)
        return succeeds != (guess in self._turned)

    def _run_all(self, nodes: Sequence[Node], is_tested: bool = False) -> bool:
        statements = _statements(nodes)
        results = [self._run(node, is_tested and node is statements[-1]) for node in statements]
        return results[-1] if results else True

    def _run(self, node: Node, is_tested: bool = False) -> bool:
        """Follow one statement, and return whether it succeeds. `is_tested` is whether the script asks that."""
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise TooComplex
        self._line = self._outer_line or node.start_point.row + 1
        children = node.children
        match node.type:
            case "command":
                return self._command(node, is_tested)
            case "variable_assignment" if not _is_cut_short(node):
                self._assign(_source(node))
            case "declaration_command":
                self._run_all([child for child in children if child.type == "variable_assignment"])
            case "unset_command":
                for name in self._expander.words(_source(node), self._line):
                    self._variables.pop(name.text, None)
            case "list":
                left, right = _statements(children)
                succeeded = self._run(left, is_tested=True)
                goes_on = succeeded == any(child.type == "&&" for child in children)
                return self._run(right, is_tested) if goes_on else succeeded
            case "negated_command":
                return not self._run_all(children, is_tested=True)
            case "test_command":
                return self._test_command(_source(node))
            case "compound_statement" if children[0].type == "((":
                return self._test_command(_source(node))
            case "if_statement":
                self._if(children)
            case "case_statement":
                self._case(node)
            case "for_statement":
                self._for(node)
            case "while_statement" | "c_style_for_statement":
                self._loop_once(node)
            case "function_definition":
                self._functions[_source(_statements(children)[0])] = _statements(children)[-1]
            case "subshell":
                return self._in_subshell(lambda: self._run_all(children, is_tested))
            case "redirected_statement":
                return self._redirected(node, is_tested)
            case "pipeline":
                return self._in_subshell(lambda: self._run_all(children, is_tested))
            case "program" | "compound_statement" | "do_group" | "variable_assignments":
                return self._run_all(children, is_tested)
            case _:
                self.trace.unread_lines.append(self._line)
        return True

    def _redirected(self, node: Node, is_tested: bool) -> bool:
        body, *redirects = _statements(node.children)
        # The parser takes the arguments that follow a redirection for more of its targets.
        later = [target for each in redirects for target in each.children_by_field_name("destination")[1:]]
        if body.type == "command":
            return self._command(body, is_tested, " ".join(map(_source, later)))
        return body.type.endswith("redirect") or self._run(body, is_tested)

    def _assign(self, source: str) -> None:
        name, _, value = source.partition("=")
        appends = name.endswith("+")
        name, has_index, _ = name.removesuffix("+").partition("[")
        before = self._variables.get(name, []) if appends else []
        if has_index:
            self._variables[name] = [Word(unknown(f"${name}"), self._line)]
        elif value.startswith("("):
            self._variables[name] = [*before, *self._expander.words(value[1:-1], self._line)][:LONGEST_VALUE]
        else:
            text = (before[0].text if before else "") + self._expander.text(value)
            self._variables[name] = [Word(text if len(text) <= LONGEST_VALUE else unknown("(too long)"), self._line)]

    def _test_command(self, source: str) -> bool:
        result: bool | None
        if source.startswith("(("):
            assigned = re.fullmatch(r"(?s)\s*(?:\+\+|--)?(\w+)\s*(?:\+\+|--|[-+*/]?=(?!=).*)?", source[2:-2])
            number = known(self._expander.arithmetic(source[2:-2]))
            if assigned and number is None:
                self._variables[assigned[1]] = [Word(unknown(source), self._line)]
            result = None if number is None else number != "0"
        elif source.startswith("[["):
            operands = re.findall(
                r"""(?:"[^"]*"|'[^']*'|\$\{[^}]*\}|\$\([^)]*\)|\S)+""", source[2:-2].replace("\\\n", "")
            )
            result = _test(list(map(self._expander.text, operands)), has_patterns=True)
        else:
            result = _test([word.text for word in self._expander.words(source[1:-1], 0)], has_patterns=False)
        if result is None:  # a file that a script asks about is usually there
            return self._guess(source, succeeds=not re.search(r"(^|\s)(!|-z)\s", source))
        return result

    def _if(self, children: Sequence[Node]) -> None:
        then = next((place for place, child in enumerate(children) if child.type == "then"), 0)
        clauses = [child for child in children if child.type in ("elif_clause", "else_clause")]
        if self._run_all(children[:then], is_tested=True):
            self._run_all([child for child in children[then:] if child not in clauses])
        elif clauses:  # an `else` has no condition, and so passes
            self._if([*clauses[0].children, *clauses[1:]])

    def _case(self, node: Node) -> None:
        subject = _source(_statements(node.children)[0])
        value = known(self._expander.text(subject))
        for item in (child for child in node.children if child.type == "case_item"):
            closing = next((place for place, child in enumerate(item.children) if child.type == ")"), 0)
            written = "".join(map(_source, item.children[:closing])).removeprefix("(")
            patterns = list(map(self._expander.text, written.split("|")))
            if value is None and "*" not in patterns:
                matches = self._guess(f"case {subject} in {written})", succeeds=False)
            else:
                matches = any(fnmatch.fnmatchcase(value or "", pattern) for pattern in patterns)
            if matches:
                self._run_all(item.children[closing:])
                return

    def _for(self, node: Node) -> None:
        variable, *values, body = _statements(node.children)
        for word in self._expander.words(_span(node, values) if values else '"$@"', self._line):
            is_expanded_further = re.search(r"[*?]|\{.*(\.\.|,).*\}", word.text)
            self._variables[_source(variable)] = [Word(unknown(word.text), word.line) if is_expanded_further else word]
            if not self._goes_on_after(body):
                return

    def _loop_once(self, node: Node) -> None:
        """How often it goes round is not followed, so what it sets is unknown afterwards."""
        *conditions, body = _statements(node.children)
        is_until = node.children[0].type == "until"
        if node.type == "while_statement" and self._run_all(conditions, is_tested=True) == is_until:
            return
        before = dict(self._variables)
        self._goes_on_after(body)
        for name, values in self._variables.items():
            if before.get(name) != values:
                self._variables[name] = [Word(unknown(f"${name}"), self._line)]

    def _goes_on_after(self, body: Node) -> bool:
        try:
            self._run(body)
        except _Jump as jump:
            if jump.command not in ("break", "continue"):
                raise
            return jump.command == "continue"
        return True

    def _command(self, node: Node, is_tested: bool, more: str = "") -> bool:
        if any(part.type == "variable_assignment" and _is_cut_short(part) for part in node.children):
            self.trace.unread_lines.append(self._line)
        parts = [part for part in _statements(node.children) if part.type != "variable_assignment"]
        parts = [part for part in parts if not part.type.endswith("redirect")]
        if not parts:
            return True
        line = self._outer_line or parts[0].start_point.row + 1
        words = self._expander.words(f"{_span(node, parts)} {more}", line)
        if not words:
            return True
        texts = [word.text for word in words]
        if texts[0] in self._functions:
            return self._call(self._functions[texts[0]], words[1:])
        if texts[0] == "eval":
            return self.run_text(" ".join(texts[1:]))
        for place, text in enumerate(texts[:-2]):
            if os.path.basename(text) in ("bash", "sh") and texts[place + 1] in ("-c", "-lc"):
                return self._in_subshell(functools.partial(self.run_text, texts[place + 2]))
        self.trace.commands.append(words)
        return self._simple_command(texts, is_tested)

    def _call(self, function: Node, arguments: list[Word]) -> bool:
        before = self._variables.get("@", [])
        self._variables["@"] = arguments
        try:
            return self._run(function)
        except _Jump as jump:
            if jump.command != "return":
                raise
            return jump.succeeds
        finally:
            self._variables["@"] = before

    def _simple_command(self, texts: list[str], is_tested: bool) -> bool:
        name, *arguments = texts
        # An exit with an error is passed over. It asks for an argument or a variable, whose use is then a doubt.
        if name in ("return", "break", "continue") or (name == "exit" and arguments in ([], ["0"])):
            raise _Jump(name, arguments in ([], ["0"]))
        if name == "echo":
            self._output.append(" ".join(text for text in arguments if text not in ("-n", "-e")))
        elif name == "pwd":
            self._output.append(self._variables.get("PWD", [Word(unknown("$(pwd)"), 0)])[0].text)
        elif name == "cd":
            self._variables["PWD"] = [Word(unknown("$PWD"), self._line)]
        elif name == "shift":
            count = int(arguments[0]) if arguments and arguments[0].isdecimal() else 1
            self._variables["@"] = self._variables.get("@", [])[count:]
        elif name in ("read", "mapfile", "readarray", "let", "getopts") or texts[:2] == ["printf", "-v"]:
            for variable in re.findall(r"(?:^| )([A-Za-z_]\w*)", " ".join(arguments)):
                self._variables[variable] = [Word(unknown(f"${variable}"), self._line)]
        elif name == "test":
            return self._test_command(f"[ {' '.join(map(repr, map(shown, arguments)))} ]")
        elif name == "false":
            return False
        elif name not in _ALWAYS_WORK:
            # Such a test mostly looks for an NPU, which the usual machine lacks.
            succeeds = not is_tested or self._guess(" ".join(texts), succeeds=False)
            is_silent = any(text.startswith("import ") and "print" not in text for text in arguments)
            if succeeds and not is_silent:
                self._output.append(unknown(name))
            return succeeds
        return True


def _span(parent: Node, nodes: Sequence[Node]) -> str:
    """The source from the first of these children to the last."""
    text = (parent.text or b"")[nodes[0].start_byte - parent.start_byte : nodes[-1].end_byte - parent.start_byte]
    return text.decode(errors="replace")


def follow(script: str, turned: Set[Guess] = frozenset()) -> Trace:
    """Follow the script, with the opposite outcome for the guesses in `turned`. Raises TooComplex."""
    shell = _Shell(turned)
    try:
        shell.run_text(re.sub("[\x00-\x03]", "", script.replace("\r\n", "\n")), is_inner=False)
    except _Jump:
        pass
    except RecursionError:
        raise TooComplex from None
    return shell.trace
