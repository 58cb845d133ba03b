import typer

app = typer.Typer(no_args_is_help=True, help="Pack, index, check and list WebDataset tars.")
