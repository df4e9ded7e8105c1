"""A script that can go on from its checkpoint, and the flags of a sweep over it."""

# It saves after each epoch, and waits in its fourth for as long as the gate is closed.
RESUMABLE = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
first = int(open("out/epoch").read()) + 1 if "--resume" in sys.argv else 1
os.makedirs("out", exist_ok=True)
for epoch in range(first, 7):
    open(os.environ["TRAINED"], "a").write(str(epoch))
    while epoch == 4 and os.path.exists(os.environ["GATE"]):
        time.sleep(0.02)
    open("out/epoch", "w").write(str(epoch))
    open(f"out/{epoch}.pt", "w").close()
    os.path.exists(f"out/{epoch - 1}.pt") and os.remove(f"out/{epoch - 1}.pt")
    print("epoch", epoch, "loss", float(sys.argv[1]) / epoch)
"""
FLAGS = "--space", "x=choice([6])", "--objective", "loss:min", "--pattern", r"epoch (?P<step>\d+) loss (\S+)"
