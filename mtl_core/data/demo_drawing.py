"""Procedural drawing of the demo's rabbits, rats and chickens, from ellipses, polygons and lines.

In an animal's local coordinates it faces right, its body is about 1 long, y points down, and the ground is at
y = 0.45. The order of the calls to `rng` determines the pixels.
"""

import math
from collections.abc import Sequence
from random import Random

from PIL import Image, ImageDraw, ImageEnhance, ImageFilter

type Color = tuple[int, ...]
type Point = tuple[float, float]

IMAGE_SIZE = 224
_CANVAS_SIZE = 2 * IMAGE_SIZE  # Pillow doesn't antialias, so draw at twice the size and downsample.
_COAT_COLORS = (
    (240, 236, 228),
    (165, 160, 156),
    (112, 106, 104),
    (62, 56, 54),
    (150, 104, 66),
    (206, 166, 116),
)
_SKY_COLORS = (
    (160, 204, 238),
    (238, 200, 160),
    (200, 205, 212),
    (150, 116, 88),
    (84, 96, 136),
    (120, 158, 108),
)
_GROUND_COLORS = (
    (104, 156, 76),
    (150, 120, 84),
    (214, 188, 116),
    (140, 140, 144),
    (222, 226, 232),
    (72, 112, 64),
)
_PINK = (226, 160, 160)
_RED = (204, 48, 44)
_YELLOW = (232, 176, 56)
_DARK = (24, 20, 20)


class _Painter:
    """Draws in an animal's local coordinates, with a random rotation, horizontal stretch and flip.

    `size` and `position` are fractions of the canvas.
    """

    def __init__(self, draw: ImageDraw.ImageDraw, rng: Random, size: float, position: complex) -> None:
        self._draw = draw
        self._scale = size * _CANVAS_SIZE
        self._center = position * _CANVAS_SIZE
        angle = rng.gauss(0, 0.2)
        self._rotation = complex(math.cos(angle), math.sin(angle))
        self._stretch = rng.choice((-1, 1)) * rng.uniform(0.85, 1.15)

    def draw_polygon(self, points: Sequence[Point], color: Color) -> None:
        self._draw.polygon(self._transform_points(points), color)

    def draw_line(self, points: Sequence[Point], width: float, color: Color) -> None:
        self._draw.line(
            self._transform_points(points), color, max(1, round(width * self._scale)), joint="curve"
        )

    def draw_ellipse(
        self, x: float, y: float, radius_x: float, radius_y: float, color: Color, angle: float = 0
    ) -> None:
        rotation = complex(math.cos(angle), math.sin(angle))
        outline = (
            complex(radius_x * math.cos(step * math.tau / 20), radius_y * math.sin(step * math.tau / 20))
            for step in range(20)
        )
        self.draw_polygon(
            [(x + (point * rotation).real, y + (point * rotation).imag) for point in outline], color
        )

    def draw_lobe(self, x: float, y: float, length: float, width: float, color: Color, angle: float) -> None:
        """Draw an ellipse with one end at (x, y), such as an ear or a feather."""
        radius = length / 2
        self.draw_ellipse(
            x + radius * math.cos(angle), y + radius * math.sin(angle), radius, width / 2, color, angle
        )

    def _transform_points(self, points: Sequence[Point]) -> list[Point]:
        transformed = (
            self._center + complex(x * self._stretch, y) * self._rotation * self._scale for x, y in points
        )
        return [(point.real, point.imag) for point in transformed]


def draw_animal(species: str, rng: Random) -> Image.Image:
    """Return an RGB image of `IMAGE_SIZE` pixels square, with an animal of `species` in the foreground."""
    image = Image.new("RGB", (_CANVAS_SIZE, _CANVAS_SIZE), _perturb_color(rng.choice(_SKY_COLORS), rng))
    draw = ImageDraw.Draw(image, "RGBA")
    ground = _perturb_color(rng.choice(_GROUND_COLORS), rng)
    _draw_background(draw, rng, ground)
    size, direction = rng.uniform(0.2, 0.46), rng.choice((-1, 1))
    # Half of the images have a smaller distractor animal behind the labelled one.
    distractor = (
        rng.choice(list(_DRAW_FUNCTIONS)),
        size * rng.uniform(0.55, 0.85),
        complex(0.5 + 0.26 * direction, 0.48),
    )
    target = species, size, complex(0.5 - direction * rng.uniform(0, 0.15), rng.uniform(0.56, 0.7))
    for animal_species, animal_size, position in [distractor, target][rng.randrange(2) :]:
        painter = _Painter(draw, rng, animal_size, position)
        painter.draw_ellipse(0, 0.45, 0.65, 0.09, (0, 0, 0, 60))
        _DRAW_FUNCTIONS[animal_species](painter, rng, _perturb_color(rng.choice(_COAT_COLORS), rng))
    _draw_foreground(draw, rng, ground)
    image = image.reduce(_CANVAS_SIZE // IMAGE_SIZE).filter(
        ImageFilter.GaussianBlur(rng.uniform(0, 1.2) ** 2)
    )
    return ImageEnhance.Brightness(image).enhance(rng.uniform(0.65, 1.1))


def _draw_rabbit(painter: _Painter, rng: Random, coat: Color) -> None:
    posture = rng.uniform(0, 1)  # from crouching to sitting up
    x, y = 0.46 - 0.16 * posture, 0.08 - 0.42 * posture
    ear_angle, length = rng.uniform(-2.9, -1.4), rng.uniform(0.3, 0.58)
    painter.draw_lobe(
        x - 0.03, y - 0.08, length, 0.13, _scale_color(coat, 0.8), ear_angle + rng.uniform(0.15, 0.5)
    )
    painter.draw_ellipse(-0.46, 0.24, 0.1, 0.1, _scale_color(coat, 1.3))
    painter.draw_line([(0.24, 0.1), (0.3, 0.42), (0.4, 0.43)], 0.09, _scale_color(coat, 0.9))
    _draw_body(painter, rng, coat, 0.13 - 0.05 * posture, 0.45, rng.uniform(0.25, 0.32), -0.7 * posture)
    painter.draw_ellipse(-0.18, 0.24, 0.23, 0.2, _scale_color(coat, 0.9))
    painter.draw_ellipse(-0.05, 0.42, 0.22, 0.05, _scale_color(coat, 0.85))
    painter.draw_lobe(x - 0.08, y - 0.06, length, 0.14, coat, ear_angle)
    painter.draw_lobe(x - 0.08, y - 0.06, length * 0.85, 0.06, _PINK, ear_angle)
    painter.draw_ellipse(x, y, 0.22, 0.16, coat, 0.3)
    _draw_face(painter, x + 0.06, y - 0.03, x + 0.2, y + 0.06)


def _draw_rat(painter: _Painter, rng: Random, coat: Color) -> None:
    posture = rng.uniform(0, 1) ** 2
    x, y = 0.46 - 0.16 * posture, 0.18 - 0.48 * posture
    amplitude, phase, length = rng.uniform(0.05, 0.3), rng.uniform(0, math.tau), rng.uniform(0.3, 0.8)
    tail = [
        (-0.34 - length * step / 10, 0.3 + amplitude * step / 10 * math.sin(phase + step / 2))
        for step in range(11)
    ]
    painter.draw_line(tail, 0.035, _scale_color(_PINK, 0.9))
    painter.draw_line(
        [(0.22, 0.2 - 0.2 * posture), (0.3, 0.43 - 0.35 * posture), (0.4, 0.44 - 0.35 * posture)], 0.04, _PINK
    )
    _draw_body(painter, rng, coat, 0.19 - 0.1 * posture, 0.46, rng.uniform(0.2, 0.29), -0.75 * posture)
    painter.draw_ellipse(-0.2, 0.28, 0.19, 0.15, _scale_color(coat, 0.9))
    painter.draw_ellipse(-0.1, 0.43, 0.13, 0.03, _PINK)
    ear_radius = rng.uniform(0.07, 0.12)
    painter.draw_ellipse(x + 0.02, y - 0.15, ear_radius * 0.8, ear_radius, _scale_color(coat, 0.8))
    painter.draw_ellipse(x, y, 0.19, 0.14, coat, 0.3)
    painter.draw_polygon([(x + 0.07, y - 0.11), (x + 0.32, y + 0.09), (x, y + 0.14)], coat)
    painter.draw_ellipse(x - 0.1, y - 0.14, ear_radius * 0.9, ear_radius, _scale_color(coat, 0.9))
    painter.draw_ellipse(x - 0.09, y - 0.13, ear_radius * 0.55, ear_radius * 0.7, _PINK)
    _draw_face(painter, x + 0.09, y - 0.02, x + 0.31, y + 0.09)


def _draw_chicken(painter: _Painter, rng: Random, coat: Color) -> None:
    posture = rng.uniform(0, 1) ** 0.5  # from pecking to looking out
    x, y = 0.58 - 0.24 * posture, 0.3 - 0.82 * posture
    body_y = rng.choice((-0.08, -0.08, 0.17))  # standing or sitting
    for hip in (-0.08, 0.08) if body_y < 0 else ():
        foot = hip + rng.uniform(-0.1, 0.1)
        painter.draw_line([(hip, 0.1), (foot, 0.43), (foot + 0.13, 0.45), (foot - 0.06, 0.45)], 0.03, _YELLOW)
    length = rng.uniform(0.25, 0.55)
    for feather in range(4):
        painter.draw_lobe(
            -0.26, body_y, length, 0.14, _scale_color(coat, rng.uniform(0.6, 1)), -2 - 0.27 * feather
        )
    painter.draw_line([(0.18, body_y), (x, y)], 0.2, coat)
    _draw_body(painter, rng, coat, body_y, 0.39, rng.uniform(0.25, 0.31), 0)
    painter.draw_ellipse(-0.05, body_y + 0.02, 0.24, 0.14, _scale_color(coat, 0.82), 0.2)
    comb = rng.uniform(0.12, 0.24)
    for angle in (-2.1, -1.6, -1.1):
        painter.draw_lobe(x, y, comb, 0.08, _RED, angle)
    painter.draw_lobe(x + 0.07, y + 0.03, comb * 0.7, 0.07, _RED, 1.5)
    painter.draw_polygon([(x + 0.09, y - 0.04), (x + 0.24, y + 0.03), (x + 0.09, y + 0.06)], _YELLOW)
    painter.draw_ellipse(x, y, 0.125, 0.12, coat)
    painter.draw_ellipse(x + 0.04, y - 0.02, 0.024, 0.024, _DARK)


_DRAW_FUNCTIONS = {"rabbits": _draw_rabbit, "rats": _draw_rat, "chickens": _draw_chicken}


def _draw_body(
    painter: _Painter, rng: Random, coat: Color, y: float, radius_x: float, radius_y: float, angle: float
) -> None:
    painter.draw_ellipse(0, y, radius_x, radius_y, coat, angle)
    if rng.random() < 0.3:
        painter.draw_ellipse(
            rng.uniform(-0.1, 0.1), y, radius_x * 0.5, radius_y * 0.7, rng.choice(_COAT_COLORS), angle
        )
    for _ in range(40):
        hair_x, hair_y = rng.uniform(-0.6, 0.6) * radius_x, y + rng.uniform(-0.6, 0.6) * radius_y
        hair = _scale_color(coat, rng.uniform(0.8, 1.15))
        painter.draw_line([(hair_x, hair_y), (hair_x - 0.06, hair_y + 0.025)], 0.012, hair)


def _draw_face(painter: _Painter, eye_x: float, eye_y: float, nose_x: float, nose_y: float) -> None:
    painter.draw_ellipse(eye_x, eye_y, 0.028, 0.028, _DARK)
    painter.draw_ellipse(eye_x + 0.008, eye_y - 0.008, 0.009, 0.009, (255, 255, 255))
    painter.draw_ellipse(nose_x, nose_y, 0.028, 0.024, _PINK)
    for droop in (0.02, 0.07, 0.12):
        painter.draw_line(
            [(nose_x - 0.04, nose_y + 0.02), (nose_x - 0.2, nose_y + droop)], 0.005, (230, 230, 230)
        )


def _draw_background(draw: ImageDraw.ImageDraw, rng: Random, ground: Color) -> None:
    horizon = rng.uniform(0.2, 0.55) * _CANVAS_SIZE
    for _ in range(rng.randrange(7)):
        bush = (*_perturb_color(rng.choice(_GROUND_COLORS), rng), 170)
        draw.circle((rng.uniform(0, _CANVAS_SIZE), horizon), rng.uniform(20, 80), bush)
    left, right = (horizon + rng.uniform(-20, 20) for _ in range(2))
    draw.polygon([(0, left), (_CANVAS_SIZE, right), (_CANVAS_SIZE, _CANVAS_SIZE), (0, _CANVAS_SIZE)], ground)
    for _ in range(rng.randrange(5, 40)):
        x, y, width = (
            rng.uniform(0, _CANVAS_SIZE),
            rng.uniform(horizon + 20, _CANVAS_SIZE),
            rng.uniform(6, 50),
        )
        draw.ellipse((x, y, x + width, y + width / 2.5), _scale_color(ground, rng.uniform(0.75, 1.2)))


def _draw_foreground(draw: ImageDraw.ImageDraw, rng: Random, ground: Color) -> None:
    """Draw tall grass, a fence or a boulder, which may occlude the features that identify the species."""
    for _ in range(rng.choice((0, 15, 40, 80))):
        x, top = rng.uniform(0, _CANVAS_SIZE), rng.uniform(0.4, 0.9) * _CANVAS_SIZE
        blade = [(x - 5, _CANVAS_SIZE), (x + rng.uniform(-50, 50), top), (x + 5, _CANVAS_SIZE)]
        draw.polygon(blade, _scale_color(ground, rng.uniform(0.55, 1.15)))
    if (occluder_choice := rng.random()) < 0.25:
        wood, gap = _perturb_color(_COAT_COLORS[4], rng), rng.randrange(80, 150)
        for x in range(-rng.randrange(gap), _CANVAS_SIZE, gap):
            draw.rectangle((x, rng.uniform(20, 60), x + gap / 4, _CANVAS_SIZE), wood)
    elif occluder_choice < 0.5:
        x, y = rng.choice((0.2, 0.8)) * _CANVAS_SIZE, rng.uniform(0.8, 0.95) * _CANVAS_SIZE
        stone, radius = _perturb_color(_COAT_COLORS[1], rng), rng.uniform(110, 180)
        distances = [radius * rng.uniform(0.8, 1.1) for _ in range(7)]
        outline = [
            (x + 0.8 * distance * math.cos(step / 1.9), y - distance * math.sin(step / 1.9))
            for step, distance in enumerate(distances)
        ]
        draw.polygon(outline, stone)
        draw.polygon([*outline[:4], (x + radius / 4, y)], _scale_color(stone, 0.85))


def _scale_color(color: Color, factor: float) -> Color:
    return tuple(min(255, round(value * factor)) for value in color)


def _perturb_color(color: Color, rng: Random) -> Color:
    return _scale_color(tuple(value + rng.randint(-8, 8) for value in color), rng.uniform(0.88, 1.1))
