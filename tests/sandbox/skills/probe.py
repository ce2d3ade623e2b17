"""Runs the code that it is given, so that one build serves every test."""

import json
import os
import random
import socket
import sys
import time
from typing import Any

from pydantic import BaseModel

import pharia_skill as ps


class Input(BaseModel):
    code: str


class Output(BaseModel):
    result: Any


@ps.message_stream
def probe(csi: ps.Csi, writer: ps.MessageWriter[Output], input: Input) -> None:
    modules = {module.__name__: module for module in (json, os, random, socket, sys, time)}
    scope = {"csi": csi, "writer": writer, "ps": ps, "Output": Output, **modules}
    exec(input.code, scope)
    if "result" in scope:
        writer.begin_message()
        writer.end_message(Output(result=scope["result"]))
