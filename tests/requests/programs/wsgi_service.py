"""A Flask service, and a Django one."""

import time
from pathlib import Path

import flask

import gputrace

app = flask.Flask(__name__)


@gputrace.trace(model="item")
def model():
    return "ok"


def wait_for_file(name):
    while not Path(name).exists():
        time.sleep(0.005)


@app.get("/items/<int:number>")
def item(number):
    return model()


@app.get("/busy")
def busy():
    return "", 503


@app.get("/stream")
def stream():
    return (model() for _ in range(2))


@app.get("/leave")
def leave():
    def forever():
        while True:
            yield b"." * 1000

    return forever()


@app.get("/block")
def block():
    Path("blocked").touch()
    wait_for_file("sent")
    time.sleep(0.5)
    return ""


def flask_app(environ, start_response):
    if environ["PATH_INFO"] == "/raise":
        raise KeyError("missing")
    return app(environ, start_response)


urlpatterns = []


def django_app():
    from django.conf import settings
    from django.core.wsgi import get_wsgi_application
    from django.http import HttpResponse
    from django.urls import include, path

    settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], SECRET_KEY="test")
    urlpatterns.append(path("api/", include([path("items/<int:number>", lambda _, number: HttpResponse(model()))])))
    return get_wsgi_application()
