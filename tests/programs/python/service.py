"""A web service with three leaks, and a route that does the same work and keeps nothing."""

import json
import uuid

import numpy
from flask import Flask
from lxml import etree

app = Flask(__name__)
sessions, elements, views = {}, [], []
PAGE = "<page>" + "<row id='1'>some text</row>" * 30 + "</page>"


def describe(key):
    return {"key": key, "labels": [f"{key}/{index}" for index in range(60)]}  # leaks


@app.route("/login")
def login():
    key = uuid.uuid4().hex
    sessions[key] = describe(key)
    return "ok"


@app.route("/parse")
def parse():
    # One element keeps its whole document, and one view its whole array.
    page = etree.fromstring(PAGE)  # leaks
    elements.append(page[0])
    views.append(numpy.ones(1000)[:1])  # leaks
    return "ok"


@app.route("/health")
def health():
    etree.fromstring(PAGE)
    numpy.ones(1000)
    return json.dumps(describe("health"))
