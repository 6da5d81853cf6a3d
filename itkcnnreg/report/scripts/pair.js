import { edit } from "editor";

edit();
