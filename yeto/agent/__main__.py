from yeto.agent.loop import main
from yeto.processes import run_worker

if __name__ == "__main__":
    run_worker(main)
