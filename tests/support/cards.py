"""Stand-ins for the card tools and vendor packages of hardware that we lack."""

import shlex


def npu_table(count=8, name="910B3", used=3400, health=None, first_id=0):
    rows = [
        "| NPU   Name    | Health  | Power(W)  Temp(C)  Hugepages-Usage(page)|",
        "| Chip | Bus-Id | AICore(%) Memory-Usage(MB) HBM-Usage(MB) |",
    ]
    for card in range(count):
        rows += [
            "+====+====+====+",
            f"| {first_id + card}   {name} | {(health or {}).get(card, 'OK')} | 90.1   44   0 / 0 |",
        ]
        rows += [f"| 0 | 0000:{card + 1:02X}:00.0 | 0     0 / 0    {used}/ 65536 |"]
    return "\n".join(
        [*rows, "| NPU  Chip | Process id | Process name | Process memory(MB) |", "| 0  0 | 123 | python | 5 |"]
    )


def query_rows(count, name, total, used=2):
    return "\n".join(f"{card}, {name}, {total}, {used}, 35" for card in range(count))


def install_tool(folder, name, replies, status=0):
    """`replies` maps a shell pattern of the arguments to the output."""
    cases = "".join(f"{pattern}) echo {shlex.quote(text)}; exit {status};;\n" for pattern, text in replies.items())
    (folder / name).write_text(f'#!/bin/sh\ncase "$*" in\n{cases}esac\necho "unknown option"; exit 2\n')
    (folder / name).chmod(0o755)


def install_packages(folder, **versions):
    for name, version in versions.items():
        (folder / f"{name}-{version}.dist-info").mkdir(parents=True, exist_ok=True)
