"""Times parsing, checking and compiling at 10,000 and 100,000 ops, on graphs of several shapes.

Times are the command's own CPU seconds, without the kernel's, which follow the disk. A cost that is linear
grows about tenfold, and a quadratic one a hundredfold.
"""

import argparse
import struct
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from common import ANEKIT, finish

WIDTH = 16
ROW = f"tensor<fp16, [1, {WIDTH}]>"
# Large graphs outgrow the processor's caches, so linear cost grows somewhat faster than the size.
MOST_EXCESS = 2.5


class Program:
    """MIL text and its weight file, built op by op. Every value is one row."""

    def __init__(self) -> None:
        self.inputs, self.outputs = ["x"], list[str]()
        self.lines, self.weights = list[str](), bytearray(64)

    def op(self, name: str, ty: str = ROW, **operands: str) -> str:
        result, given = f"v{len(self.lines)}", ", ".join(f"{key} = {text}" for key, text in operands.items())
        self.lines.append(f"{ty} {result} = {name}({given});")
        return result

    def matrix(self) -> str:
        """A constant that differs from all earlier ones."""
        at, ty = len(self.weights), f"tensor<fp16, [{WIDTH}, {WIDTH}]>"
        digits = [int(digit) / 64 for digit in f"{at:0{WIDTH}}"]
        data = struct.pack(f"<{WIDTH}e", *digits) * WIDTH
        self.weights += struct.pack("<IIQQ40x", 0xDEADBEEF, 1, len(data), at + 64) + data
        return f'{ty}(BLOBFILE(path = string("@model_path/weights.bin"), offset = uint64({at})))'

    def save(self, folder: Path) -> Path:
        struct.pack_into("<II", self.weights, 0, len(self.weights) // (64 + 2 * WIDTH * WIDTH), 2)
        (folder / "weights.bin").write_bytes(self.weights)
        inputs, body = ", ".join(f"{ROW} {name}" for name in self.inputs), "\n".join(self.lines)
        text = f"program(1.3) {{ func main<ios18>({inputs}) {{\n{body}\n}} -> ({', '.join(self.outputs)}); }}"
        (folder / "model.mil").write_text(text)
        return folder / "model.mil"


def chain(program: Program, ops: int) -> None:
    x = "x"
    for _ in range(ops // 4):
        normed = program.op("layer_norm", x=x, axes="tensor<int32, [1]>([1])")
        x = program.op("add", x=x, y=program.op("mul", x=program.op("tanh", x=normed), y="fp16(0.5)"))
    program.outputs.append(x)


def constants(program: Program, ops: int) -> None:
    """Rules and passes look back through arithmetic with constants, and through reshapes."""
    x = "x"
    for _ in range(ops // 2):
        x = program.op("reshape", x=x, shape=f"tensor<int32, [2]>([1, {WIDTH}])")
    for _ in range(ops // 4):
        x = program.op("add", x=x, y="fp16(0.5)")
        program.outputs.append(program.op("sqrt", x=x))


def weights(program: Program, ops: int) -> None:
    x = "x"
    for _ in range(ops // 2):
        x = program.op("relu", x=program.op("linear", x=x, weight=program.matrix()))
    program.outputs.append(x)


def fan_out(program: Program, ops: int) -> None:
    """The branches are joined in halves, which keeps each within the engine's longest axis."""
    for _ in range(2):
        branches = [program.op("mul", x="x", y=f"fp16({index % 1000}.5)") for index in range(ops // 2)]
        ty, values = f"tensor<fp16, [{ops // 2}, {WIDTH}]>", f"({', '.join(branches)})"
        program.outputs.append(program.op("concat", ty, values=values, axis="int32(0)"))


def ports(program: Program, ops: int) -> None:
    program.inputs = [f"x{index}" for index in range(ops)]
    program.outputs = [program.op("relu", x=name) for name in program.inputs]


def alternation(program: Program, ops: int) -> None:
    """sin runs on the host, so every tenth op ends an engine program."""
    x = "x"
    for index in range(ops):
        x = program.op("tanh" if index % 10 else "sin", x=x)
    program.outputs.append(x)


SHAPES: dict[str, Callable[[Program, int], None]] = {
    shape.__name__: shape for shape in (chain, constants, weights, fan_out, ports, alternation)
}


def seconds(command: list[str | Path], cache: Path) -> float:
    return finish(command, cache, quiet=True).user_seconds


def measure(anekit: Path, shape: str, ops: int) -> dict[str, float]:
    program = Program()
    SHAPES[shape](program, ops)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        model, cache = program.save(folder), folder / "cache"
        return {
            "parse": seconds([anekit, "inspect", model, "--json"], cache),
            "check": seconds([anekit, "check", model, "--json"], cache),
            "compile": seconds([anekit, "compile", model, "-o", folder / "out", "--json"], cache),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES), help=f"any of: {', '.join(SHAPES)}")
    parser.add_argument("--anekit", type=Path, default=ANEKIT)
    parser.add_argument("--ops", type=int, default=10_000, help="in the smaller graph")
    arguments = parser.parse_args()
    if unknown := set(arguments.shapes) - set(SHAPES):
        parser.error(f"there is no shape {unknown.pop()}")

    print(f"Measured CPU seconds at {arguments.ops:,} and {10 * arguments.ops:,} ops")
    steep = []
    for shape in arguments.shapes:
        small, large = (measure(arguments.anekit, shape, arguments.ops * factor) for factor in (1, 10))
        for work in small:
            # The clock ticks too seldom for shorter times.
            growth = large[work] / max(small[work], 0.02)
            print(f"{shape:13}{work:9}{small[work]:7.2f}{large[work]:8.2f}{growth:7.1f} x", flush=True)
            if growth > 10 * MOST_EXCESS:
                steep.append(f"{work} of {shape}")
    if steep:
        sys.exit(f"more than linear: {', '.join(steep)}")


if __name__ == "__main__":
    main()
