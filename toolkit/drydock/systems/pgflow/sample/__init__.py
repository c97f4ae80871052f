"""A pgflow to practise on: its real SQL, with stand-ins for Supabase and for its worker. None of them connects out."""
