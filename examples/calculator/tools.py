"""A tool is a typed function. The model sees its name, its docstring and its parameters."""

import ast
import operator

_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def _value(node: ast.expr) -> float:
    match node:
        case ast.Constant(value=int() | float() as number):
            return float(number)
        case ast.UnaryOp(op=ast.USub(), operand=inner):
            return -_value(inner)
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(left), _value(right))
    raise ValueError("an expression has only numbers, brackets and + - * /")


def calculate(expression: str) -> str:
    """Work out an arithmetic expression, such as (3 + 4) * 12."""
    return f"{_value(ast.parse(expression.strip(), mode='eval').body):.12g}"
