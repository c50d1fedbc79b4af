"""The baseline that every other method is measured against, and must equal."""

from outrider.pipelines.method import Method, register

register(Method(name="plain", family="plain", summary="One token for each pass of the target."))
