"""A stand-in for the GPU's driver that runs each compiled kernel's TTIR on CPU tensors.

It knows the operations that the tests' kernels and the probes use, and no others.
"""

import ctypes
import functools
import itertools
import re
from types import SimpleNamespace

import numpy as np
import torch
from triton.backends.compiler import GPUTarget

VALUE = re.compile(r"%[\w.#$-]+")
SYMBOL = re.compile(r'@"?([\w.]+)')
DTYPES = {"i1": bool, "i8": np.int8, "i32": np.int32, "i64": np.int64, "f32": np.float32}
DTYPES["f64"] = np.float64
ELEMENTWISE = {
    **dict.fromkeys(("addi", "addf"), np.add),
    **dict.fromkeys(("subi", "subf"), np.subtract),
    **dict.fromkeys(("muli", "mulf"), np.multiply),
    **dict.fromkeys(("extsi", "extui", "trunci", "sitofp", "uitofp", "extf"), np.asarray),
    **dict.fromkeys(("ptr_to_int", "int_to_ptr", "splat", "broadcast"), np.asarray),
    **{"andi": np.bitwise_and, "ori": np.bitwise_or, "xori": np.bitwise_xor},
    **{"minsi": np.minimum, "maxsi": np.maximum, "remsi": np.fmod, "select": np.where},
    **{"divsi": np.floor_divide, "divf": np.divide, "maxnumf": np.fmax},
    **{"absf": np.abs, "exp": np.exp},
}
COMPARISONS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}
COMPARISONS |= {"gt": np.greater, "ge": np.greater_equal}


def driver(execute=True):
    """Without `execute`, kernels are compiled and loaded but do nothing."""
    limits = {"max_shared_mem": 227 * 1024}
    sources = {}

    def launcher(src, metadata):
        def launch(x, y, z, stream, function, packed, about, enter, leave, *values):
            if not execute:
                return
            arguments = list(flatten(tuple(src.signature.values()), values))
            for program in itertools.product(range(x), range(y), range(z)):
                Program((*program, x, y, z), sources[metadata.hash]).run(src.name, arguments)

        if execute:
            from triton.runtime.cache import get_cache_manager

            with open(get_cache_manager(metadata.hash).get_file(f"{src.name}.ttir")) as file:
                sources[metadata.hash] = parse(file.read())
        return launch

    return SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_active_torch_device=lambda: torch.device("cpu"),
        launcher_cls=launcher,
        utils=SimpleNamespace(
            load_binary=lambda *_: ("module", "function", 32, 0, 1024),
            unload_module=lambda module: None,
            get_device_properties=lambda device: limits,
        ),
    )


def flatten(kind, value):
    if isinstance(kind, tuple):
        for pair in zip(kind, value, strict=True):
            yield from flatten(*pair)
    elif kind != "constexpr":
        number = value.data_ptr() if hasattr(value, "data_ptr") else value
        yield np.asarray(number, np.int64 if kind[0] == "*" else DTYPES[kind.replace("p", "")])


def parse(text):
    """Functions by name. An operation is its text and its regions, each a list of operations."""
    text = re.sub(r" ?loc\((?:[^()]|\([^()]*\))*\)| *//.*", "", text)
    stack = [SimpleNamespace(regions=[[]])]
    for line in map(str.strip, text.splitlines()):
        if line.startswith("}") and line.endswith("{"):
            stack[-1].regions.append([])
        elif line.startswith("}"):
            stack.pop()
        elif line and not line.startswith("#"):
            operation = SimpleNamespace(text=line, regions=[[]])
            stack[-1].regions[-1].append(operation)
            if line.endswith("{"):
                stack.append(operation)
    return {SYMBOL.search(op.text)[1]: op for op in stack[0].regions[0][0].regions[0]}


def result_type(text):
    kind = re.split(" : | -> | to |, ", text)[-1]
    shape = tuple(map(int, re.findall(r"(\d+)x", kind)))
    return shape, np.int64 if "ptr" in kind else DTYPES[re.findall(r"[if]\d+", kind)[-1]]


def pointee(text):
    return np.dtype(DTYPES[re.search(r"!tt\.ptr<(\w+)>", text)[1]])


def cell(address, dtype):
    return np.frombuffer((ctypes.c_char * dtype.itemsize).from_address(int(address)), dtype)


class Program:
    def __init__(self, ids, functions):
        self.functions = functions
        self.ids, self.values = dict(zip("xyzXYZ", ids, strict=True)), {}

    def run(self, name, arguments):
        function = self.functions[name]
        return self.enter(function.regions[0], VALUE.findall(function.text), arguments)

    def enter(self, region, names, arguments):
        """Run a region, and return the operands of its terminator."""
        if region and region[0].text.startswith("^"):
            names = VALUE.findall(region[0].text)
        self.values.update(zip(names, arguments, strict=True))
        position = 0
        while position < len(region):
            operation = region[position]
            position += 1
            if operation.text.startswith("^"):
                continue
            result, name, rest = re.match(r'(?:(%\S+) = )?"?([\w.]+)(.*)', operation.text).groups()
            used = [self.values.get(value) for value in VALUE.findall(rest)]
            if name in ("scf.yield", "scf.condition", "tt.return", "tt.reduce.return"):
                return used
            if name.startswith("cf."):
                label = re.findall(r"\^\w+", rest)[name == "cf.cond_br" and not used[0]]
                position = next(i for i, op in enumerate(region) if op.text.startswith(label + ":"))
                continue
            found = self.evaluate(name.partition(".")[2], rest, used, operation.regions)
            if result and ":" in result:
                self.values.update({f"{result.split(':')[0]}#{i}": v for i, v in enumerate(found)})
            elif result:
                self.values[result] = found[0] if isinstance(found, list) else found
        return []

    def evaluate(self, name, text, used, regions):
        names = VALUE.findall(text)
        match name:
            case "call":
                return Program(self.ids.values(), self.functions).run(SYMBOL.search(text)[1], used)
            case "if":
                return self.enter([*regions, []][not used[0]], [], [])
            case "for":
                carried = used[5::2]
                for index in np.arange(*used[1:4], dtype=used[1].dtype):
                    carried = self.enter(regions[0], [names[0], *names[4::2]], [index, *carried])
                return carried
            case "while":
                carried = used[1::2]
                while (tested := self.enter(regions[0], names[::2], carried))[0]:
                    carried = self.enter(regions[1], [], tested[1:])
                return tested[1:]
            case "reduce":
                fold = functools.partial(
                    functools.reduce, lambda *ab: self.enter(regions[0], [], ab)[0]
                )
                return np.apply_along_axis(fold, int(re.search(r"axis = (\d)", text)[1]), used[0])
            case "get_program_id":
                return np.int32(self.ids[text.split()[0]])
            case "get_num_programs":
                return np.int32(self.ids[text.split()[0].upper()])
            case "bitcast":
                return np.array(used[0]).view(result_type(text)[1])
            case "cmpf":
                return COMPARISONS[text.split()[0].rstrip(",")[-2:]](*used)
            case "make_range":
                end, start = map(int, re.findall(r"= (\d+)", text))
                return np.arange(start, end, dtype=np.int32)
            case "constant":
                literal = re.match(r" (?:dense<)?([\w.+-]+)", text)[1]
                shape, dtype = result_type(text) if ":" in text else ((), bool)
                if literal.startswith("0x"):
                    bits = np.full(shape, int(literal, 16), f"u{np.dtype(dtype).itemsize}")
                    return bits.view(dtype)
                return np.full(shape, literal == "true" if dtype is bool else dtype(literal))
            case "reshape" | "expand_dims":
                return used[0].reshape(result_type(text)[0])
            case "addptr":
                return used[0] + used[1].astype(np.int64) * pointee(text).itemsize
            case "minui":
                return min(used, key=lambda value: value.astype(np.uint64))
            case "cmpi":
                predicate = text.split()[0].rstrip(",")
                sides = [v.astype(f"u{v.itemsize}") if predicate[0] == "u" else v for v in used]
                return COMPARISONS[predicate[-2:]](*sides)
            case "load" | "store" | "atomic_rmw" | "atomic_cas":
                return self.access(name, text, *map(np.asarray, used))
        shape, dtype = result_type(text)
        return np.broadcast_to(ELEMENTWISE[name](*used), shape).astype(dtype)

    def access(self, name, text, pointers, *operands):
        dtype = pointee(text)
        masks = operands[{"load": 0, "atomic_cas": 2}.get(name, 1) :]
        found = np.zeros(pointers.shape, dtype)
        if name == "load" and len(operands) == 2:
            found[...] = operands[1]
        for lane in np.ndindex(pointers.shape):
            if masks and not masks[0][lane]:
                continue
            memory = cell(pointers[lane], dtype)
            found[lane] = memory[0]
            if name == "store" or " exch," in text:
                memory[0] = operands[0][lane]
            elif name == "atomic_rmw":
                assert "add," in text
                memory[0] += operands[0][lane]
            elif name == "atomic_cas" and memory[0] == operands[0][lane]:
                memory[0] = operands[1][lane]
        return found
