"""Connects a server's /trace routes to the profiler, which is imported only when a trace really starts."""

from fastapi import FastAPI

from headrace.api.tracing import Profiler, TraceMiddleware
from headrace.service.service import Service


def with_trace_routes(app: FastAPI, service: Service) -> TraceMiddleware:
    def start_profiler(seconds: float) -> Profiler:
        from headrace.feedback.trace.session import ProfilerSession

        return ProfilerSession(service, seconds)

    return TraceMiddleware(app, start_profiler)
