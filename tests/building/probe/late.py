"""Imports that only a call reaches."""


def render(template, **values):
    # It requires MarkupSafe, whose native code is optional.
    import jinja2

    return jinja2.Template(template, autoescape=True).render(values)


def native():
    import numpy

    return numpy.pi


def optional():
    try:
        import a_package_that_nobody_has
    except ImportError:
        return "did without"
    return a_package_that_nobody_has
