"""Random image programs: filters with borders, pyramids, planes, tables, histograms and warps."""

import math

import loopwright as lw
from fuzz import schedules
from fuzz.drawing import Drawing
from fuzz.programs import Program, Unfit, kind

SIDES = (5, 8, 12, 13, 16, 20, 24, 31, 32, 36, 40, 47, 64, 66, 72, 130)
PLANES = ((), (), (2,), (3,), (3,), (4,))
TYPES = ["float32"] * 6 + ["uint8", "uint16", "uint16", "int16", "int32", "float16"]
BORDERS = ["'edge'"] * 6 + ["'constant'", "'reflect'", "'wrap'"]
TAPS = ((1, 1), (1, 1, 1), (1, 2, 1), (1, 3, 3, 1), (1, 4, 6, 4, 1), (1, 0, 2), (1,) * 7)
OTHER_RULES = ("li2018", "anderson2021", "halide")


def cut(axis, part):
    """Return the subscript that slices an image's rows (-2) or its columns (-1)."""
    return f"[..., {part}, :]" if axis == -2 else f"[..., {part}]"


def whole_numbers(count):
    """Return the text that turns the values of `{0}` into indices below `count`."""
    return f"np.clip(cast(np.where(abs({{0}}) < 200, {{0}}, 0) * {min(count, 8)}, 'int32'), 0, {count - 1})"


class ImageDrawing(Drawing):
    """An image's last two axes are its rows and its columns. It has one axis of planes before them, or none."""

    def program(self):
        self.most_elements = 12_000
        while math.prod(shape := (*self.pick(PLANES), self.pick(SIDES), self.pick(SIDES))) > self.most_elements:
            continue
        x = self.laid_out(shape, self.pick(TYPES))
        for _ in range(self.random.randint(2, 6)):
            x = self.moved(self.pick(self.MOVES), x)
        names = dict.fromkeys(line.name for line in [x] + [self.pick(self.lines)] * self.chance(0.15))
        allow = tuple(name for name in ("atomics", "extra_precision") if self.chance(0.3))
        return self.perhaps_differentiated(Program(tuple(self.lines), tuple(names), allow).pruned())

    def bordered(self, x, rows, columns):
        widths = [*[(0, 0)] * (len(x.shape) - 2), rows, columns]
        return self.emit(f"np.pad({{0}}, {widths}, {self.pick(BORDERS)})", x)

    def filtered(self, x, taps, axis, step=1):
        length = x.shape[axis] - len(taps) + 1
        if length < 1:
            raise Unfit
        terms = [f"{tap} * {{0}}{cut(axis, f'{at}:{at + length}:{step}')}" for at, tap in enumerate(taps) if tap]
        scale = f"/ {sum(taps)}" if kind(x) == "float" else self.pick([f"// {sum(taps)}", ">> 2", ""])
        return self.emit(f"({' + '.join(terms)}) {scale}", x)

    def blur(self, x, step=1):
        taps = self.pick(TAPS)
        if self.chance(0.8):
            widths = ((len(taps) - 1) // 2, len(taps) // 2)
            x = self.bordered(x, widths, widths)
        for axis in self.random.sample([-2, -1], 2):
            x = self.filtered(x, taps, axis, step)
        return x

    def halve(self, x):
        if self.chance(0.75):
            return self.blur(x, step=2)
        cells = "{0}[..., :{0}.shape[-2] // 2 * 2, :{0}.shape[-1] // 2 * 2]"
        pooled = f"{cells}.reshape({(*x.shape[:-2], x.shape[-2] // 2, 2, x.shape[-1] // 2, 2)}).max((-3, -1))"
        return self.emit(pooled, x) if min(x.shape[-2:]) > 1 else x

    def double(self, x):
        form = self.pick(["nearest", "linear", "bilinear", "bilinear"])
        x = x if form == "nearest" else self.bordered(x, (1, 1), (1, 1))
        for axis in self.random.sample([-2, -1], 2):
            if form == "bilinear":
                before, here, after = ("{0}" + cut(axis, part) for part in (":-2", "1:-1", "2:"))
                shape = [*x.shape]
                shape[axis] = 2 * (shape[axis] - 2)
                sides = f"np.stack([{before}, {after}], {axis}).reshape({shape})"
                x = self.emit(f"3 * np.repeat({here}, 2, {axis}) + {sides}", x)
            else:
                x = self.emit(f"np.repeat({{0}}, 2, {axis})", x)
                x = self.filtered(x, (1, 1), axis) if form == "linear" else x
        return x

    def blend(self, x, y):
        rows, columns = (min(x.shape[axis], y.shape[axis]) for axis in (-2, -1))
        a, b = (f"{{{operand}}}[..., :{rows}, :{columns}]" for operand in (0, 1))
        return self.emit(self.pick([f"{a} - {b}", f"{a} + {b}", f"{a} * {b}", f"np.maximum({a}, {b})"]), x, y)

    def pyramid(self, x):
        levels = [x]
        for _ in range(self.pick([1, 1, 2, 3])):
            levels.append(self.halve(levels[-1]))
        result = levels.pop()
        for level in reversed(levels):
            result = self.blend(level, self.double(result))
        return result

    def with_an_earlier_image(self, x):
        return self.blend(x, self.pick([line for line in self.lines if len(line.shape) in (2, 3)]))

    def extreme(self, x):
        reach, extreme = self.pick([1, 2, 5]), self.pick(["max", "min"])
        x = self.bordered(x, (reach, reach), (reach, reach))
        for axis in (-2, -1):
            x = self.emit(f"windows({{0}}, {2 * reach + 1}, {axis}).{extreme}(-1)", x)
        return x

    def planes(self, x):
        if len(x.shape) == 2:
            mosaic = "np.stack([{0}[:-1:2, :-1:2], {0}[:-1:2, 1::2], {0}[1::2, 1::2]])"
            volume = "{0} - np.arange(4, dtype={0}.dtype)[:, None, None]"
            forms = ["np.stack([{0}, {0} * {0}, {0} + 1])", volume] + [mosaic] * (min(x.shape) > 1)
        else:
            chosen = whole_numbers(x.shape[0]).replace("{0}", "{0}[:1]")
            forms = [
                "{0}[0] + 2 * {0}[-1]",
                "{0}.max(0)",
                "{0} * {0}[-1]",
                "np.concatenate([{0}[1:] * {0}[0], {0}[:1]])",
                f"np.take_along_axis({{0}}, {chosen}, 0)[0]",
            ]
        return self.emit(self.pick(forms), x)

    def curve(self, x):
        count = self.pick([7, 64, 256])
        table = self.emit(f"table(({count},), {x.dtype!r}) + {{0}}", self.input(self.pick([(), (count,)]), x.dtype))
        return self.emit(f"np.take({{1}}, {whole_numbers(count)}, mode='clip')", x, table)

    def equalise(self, x):
        bins = self.pick([4, 16, 33])
        levels = self.emit(whole_numbers(bins), x)
        lands = f"({{0}}[..., None] == np.arange({bins}, dtype=np.int32))"
        by_row = self.emit(f"{lands}.sum(-2, dtype=np.int32).reshape(-1, {bins})", levels)
        return self.emit("cast({0}.sum(0, dtype=np.int32).cumsum()[{1}], 'float32') / 64", by_row, levels)

    def grid(self, x):
        """Add the pixels of each cell into bins by their values, and read each pixel's bin back."""
        cell, bins = self.pick([2, 4, 8]), self.pick([3, 6])
        rows, columns = (side // cell for side in x.shape[-2:])
        if len(x.shape) > 2 or not rows * columns:
            raise Unfit
        x = self.emit(f"{{0}}[:{rows * cell}, :{columns * cell}]", x)
        levels, cells = self.emit(whole_numbers(bins), x), f"reshape({rows}, {cell}, {columns}, {cell})"
        lands = f"{{1}}.{cells} == np.arange({bins}, dtype=np.int32).reshape(-1, 1, 1, 1, 1)"
        grid = self.emit(f"np.where({lands}, {{0}}.{cells}, 0).sum((2, 4))", x, levels)
        grid = self.filtered(self.bordered(grid, (0, 0), (1, 1)), (1, 2, 1), -1) if self.chance(0.5) else grid
        places = f"np.arange({rows * cell})[:, None] // {cell}, np.arange({columns * cell}) // {cell}"
        return self.emit(f"{{0}}[{{1}}, {places}]", grid, levels)

    def warp(self, x):
        (rows, columns), flow = x.shape[-2:], self.input((2, *x.shape[-2:]), "int32")
        down = f"np.clip(np.arange({rows})[:, None] + {{1}}[0] % 5 - 2, 0, {rows - 1})"
        across = f"np.clip(np.arange({columns}) + {{1}}[1] % 9 - 4, 0, {columns - 1})"
        return self.emit(f"{{0}}[..., {down}, {across}]", x, flow)

    def convert(self, x):
        if kind(x) != "float":
            return self.emit(f"cast({{0}}, {self.pick(TYPES)!r})", x)
        return self.emit(f"cast({whole_numbers(256)}, {self.pick(TYPES)!r})", x)

    def turn(self, x):
        return self.emit(self.pick(["{0}.mT", "{0}[..., ::-1]", "{0}[..., ::-1, :]", "np.cumsum({0}, -2)"]), x)

    MOVES = (blur,) * 5 + (pyramid,) * 3 + (with_an_earlier_image,) * 2 + (planes,) * 3
    MOVES += (halve, double, extreme, curve, equalise, grid, grid, warp, convert, turn)


def random_image_program(seed):
    return ImageDrawing(seed).program()


def by_hand_or_by_other_rules(space, random):
    """The baselines' rules and Halide's are made for these programs, and place their stages in other ways."""
    if random.random() < 0.3:
        return schedules.by_hand(space, random)
    theirs = lw.Space(space.pipeline, space.target, rules=random.choice(OTHER_RULES))
    return schedules.from_the_space(theirs, random)


SOURCES = schedules.SOURCES | {"by hand": by_hand_or_by_other_rules}
