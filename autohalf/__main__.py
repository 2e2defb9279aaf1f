import gc


def run() -> None:
    gc.disable()  # importing libcst makes many objects and no garbage
    from .cli import main

    gc.freeze()
    gc.enable()
    status = main()
    gc.freeze()  # spares the collection at exit
    raise SystemExit(status)


if __name__ == "__main__":
    run()
